#!/usr/bin/env bash
# envs/install.sh PYTHON VENV NAME...: install envs/NAME.txt into VENV, unless it is there already.
set -euo pipefail
python=$1 venv=$2
shift 2
root=$(cd "$(dirname "$0")/.." && pwd)

if [ ! -x "$venv/bin/pip" ]; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
        echo "snaketune needs Python 3.11 or newer. Name one: make PYTHON=python3.12" >&2
        exit 1
    }
    "$python" -m venv "$venv"
fi

for name in "$@"; do
    # Compared by content, so that touching a file installs nothing.
    cmp -s "$root/envs/$name.txt" "$venv/$name.installed" && continue
    echo "Installing envs/$name.txt into $venv" >&2
    "$venv/bin/pip" install --quiet --requirement "$root/envs/$name.txt"
    cp "$root/envs/$name.txt" "$venv/$name.installed"
done

if ! cmp -s "$root/pyproject.toml" "$venv/pyproject.installed"; then
    "$venv/bin/pip" install --quiet --no-deps --editable "$root"
    cp "$root/pyproject.toml" "$venv/pyproject.installed"
fi
