#!/usr/bin/env bash
# Make a virtual environment and install into it, at the tested versions.
# Usage: scripts/install.sh PYTHON VENV PIP_ARGUMENT...
set -euo pipefail
python=$1 venv=$2
shift 2
constraints=$(dirname "$0")/../constraints.txt
"$python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 14) and "medspark needs Python 3.14.")'
[ -x "$venv/bin/python" ] || "$python" -m venv "$venv"
echo "Installing into $venv (a few minutes, once)." >&2
"$venv/bin/python" -m pip install -q -c "$constraints" setuptools wheel
"$venv/bin/python" -m pip install -q -c "$constraints" "$@"
