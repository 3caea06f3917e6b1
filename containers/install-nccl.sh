# One NCCL for torch and nccl-tests, and what it needs to reach the fabric.
source /context/containers/common.sh
python=/opt/venv/bin/python
downloads=$(mktemp -d)
chmod 755 "$downloads"

cuda=$($python -c 'import torch; print(torch.version.cuda or "")')
[ -n "$cuda" ] || fail "this torch is no CUDA build. Check TORCH_INDEX_URL and the wheel folder."
if [ -n "${NCCL_VERSION-}" ]; then
    $python -m pip install --no-deps "nvidia-nccl-cu${cuda%.*}==$NCCL_VERSION"
    $python -c 'import torch' || fail "torch does not load with NCCL $NCCL_VERSION."
fi
ln -s /opt/venv/lib/python3*/site-packages/nvidia/nccl /opt/nccl

if [ -n "${GDRCOPY_VERSION-}" ]; then
    apt_install curl
    ubuntu=$(source /etc/os-release && echo "${VERSION_ID/./_}")
    file=libgdrapi_$GDRCOPY_VERSION-1_$(dpkg --print-architecture).Ubuntu$ubuntu.deb
    folder=CUDA%20$cuda/ubuntu$ubuntu/$(uname -m | sed s/x86_64/x64/)
    curl -fsSL -o "$downloads/$file" \
        "https://developer.download.nvidia.com/compute/redist/gdrcopy/$folder/$file"
    apt_install "$downloads/$file"
fi

if is_on EFA; then
    apt_install curl
    curl -fsSL "https://efa-installer.amazonaws.com/aws-efa-installer-$EFA_VERSION.tar.gz" |
        tar -xz --no-same-owner -C "$downloads"
    flags=(-y --skip-kmod --skip-limit-conf --no-verify)
    # Newer installers can take a CUDA base for an NGC image, and then leave the plugin out.
    if dpkg --compare-versions "$EFA_VERSION" ge 1.48.0; then
        flags+=(--disable-ngc)
    fi
    apt-get update -qq
    (cd "$downloads/aws-efa-installer" && ./efa_installer.sh "${flags[@]}")
    rm -rf /var/lib/apt/lists/*

    # NCCL uses sockets, without an error, when it cannot load the plugin.
    plugin=$(find /opt/amazon -name libnccl-net.so -print -quit)
    [ -n "$plugin" ] || fail "the EFA installer $EFA_VERSION brought no aws-ofi-nccl."
    dirname "$plugin" > /etc/ld.so.conf.d/aws-ofi-nccl.conf
    ldconfig
    if ldd "$plugin" | grep -v -e libcuda.so -e libnvidia | grep 'not found'; then
        fail "$plugin lacks the libraries above."
    fi
else
    apt_install libibverbs1 ibverbs-providers ibverbs-utils librdmacm1 openmpi-bin
fi
ldconfig
rm -r "$downloads"

if { ldd -r /opt/nccl-tests/all_reduce_perf || true; } 2>&1 | grep -E 'not found|undefined symbol'; then
    echo "warning: nccl-tests will not start. Choose a NCCL_TESTS_IMAGE for this CUDA and NCCL." >&2
fi
