#!/usr/bin/env bash
# Runs jax_interop.py, from source, on the last patch of each supported minor version of JAX.
# requirements-dev.txt covers 0.10, and versions/newest.txt covers 0.12.
# Arguments, if any, replace the default list of versions.
# Requires micromamba to install Python 3.12, which JAX 0.11 needs.
set -euo pipefail
cd "$(dirname "$0")/.."

[ $# -gt 0 ] || set -- 0.6.2 0.7.2 0.8.3 0.9.2 0.11.2
environment=$PWD/.venv-jax
[ -d "$environment" ] || micromamba create -qy -p "$environment" -c conda-forge pip python=3.12
for version in "$@"; do
    "$environment/bin/python" -m pip install -q --no-compile "jax==$version" "jaxlib==$version" \
        array-api-compat filelock mypy-extensions xxhash
    PYTHONPATH=$PWD/src "$environment/bin/python" -W error checks/jax_interop.py "$version"
done
