# Sourced by the install scripts.
set -euo pipefail
export DEBIAN_FRONTEND=noninteractive PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
export PIP_PROGRESS_BAR=off
# The site's wheel folder, CA bundle and package index. None of them stays in the image.
source /context/site/variables.sh

apt_install() {
    # A base that has the packages needs no mirror.
    dpkg --status "$@" > /dev/null 2>&1 && return
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends "$@"
    apt-get clean
    rm -rf /var/lib/apt/lists/*
}

fail() {
    echo "error: $*" >&2
    exit 1
}

is_on() {
    case ${!1,,} in
        yes | true | 1) return 0 ;;
        no | false | 0 | '') return 1 ;;
        *) fail "$1 must be yes or no, not '${!1}'." ;;
    esac
}
