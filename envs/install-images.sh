#!/usr/bin/env bash
# Install what the image tests need, where it is missing and we may.
set -euo pipefail
PATH=$PATH:/usr/sbin
packages=()
for pair in buildah podman mmdebstrap docker-registry mksquashfs:squashfs-tools htpasswd:apache2-utils; do
    command -v "${pair%:*}" >/dev/null || packages+=("${pair#*:}")
done
[ -e /usr/share/doc/busybox-static ] || packages+=(busybox-static)

if [ ${#packages[@]} -gt 0 ]; then
    if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
        echo "The image tests need more programs. On Debian or Ubuntu:" >&2
        echo "  sudo apt-get install ${packages[*]}" >&2
        exit 1
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}"
fi

command -v apptainer >/dev/null && exit 0
if [ "$(id -u)" != 0 ] || ! command -v micromamba >/dev/null; then
    echo "The image tests need Apptainer. Install it, for example from conda-forge." >&2
    exit 1
fi
[ -x /opt/apptainer/bin/apptainer ] ||
    micromamba create --yes --quiet --prefix /opt/apptainer --channel conda-forge apptainer=1.4
# It finds squashfuse and its other helpers on the PATH.
printf '#!/bin/sh\nPATH=$PATH:/opt/apptainer/bin exec /opt/apptainer/bin/apptainer "$@"\n' \
    >/usr/local/bin/apptainer
chmod +x /usr/local/bin/apptainer
