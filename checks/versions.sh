#!/usr/bin/env bash
# Runs the tests from source with each named version set in checks/versions. Requires micromamba,
# because conda-forge provides each Python version and small CPU builds of torch.
set -euo pipefail
cd "$(dirname "$0")/.."

install_only=false
if [ "$1" = --install-only ]; then install_only=true && shift; fi

for name in "$@"; do
    options=()
    case $name in
    oldest) base=(python=3.11 numpy=2.0.2 "pytorch=2.5.1=cpu_generic*") ;;
    newest) base=(python=3.13 "pytorch=2.14.1=cpu*") ;;
    threaded)
        base=(python-freethreading=3.14.3)
        options=(--numpy-only)
        ;;
    *) echo "unknown version set: $name" >&2 && exit 2 ;;
    esac
    environment=$PWD/.venv-$name
    [ -d "$environment" ] || micromamba create -qy -p "$environment" -c conda-forge pip "${base[@]}"
    "$environment/bin/python" -m pip install -q -r "checks/versions/$name.txt"
    $install_only || PYTHONPATH=$PWD/src "$environment/bin/python" -m pytest -n 2 "${options[@]}"
done
