# What RCCL needs to reach InfiniBand and RoCE.
source /context/containers/common.sh

apt_install libibverbs1 ibverbs-providers ibverbs-utils libnuma1
/opt/venv/bin/python -c 'import sys, torch; sys.exit(not torch.version.hip)' ||
    fail "this torch is no ROCm build. Check TORCH_INDEX_URL and the wheel folder."
