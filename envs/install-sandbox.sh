#!/usr/bin/env bash
# Install Debian's bubblewrap, the sandbox for a model's code, where it is missing and we may.
set -euo pipefail
if command -v bwrap >/dev/null; then exit 0; fi

if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
    echo "The sandbox's tests need bubblewrap. On Debian: sudo apt-get install bubblewrap" >&2
    exit 1
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends bubblewrap
