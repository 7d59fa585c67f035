#!/usr/bin/env bash
# Installs the last commit as a wheel, as an sdist and by git URL, outside the checkout.
# The arguments are the Python interpreters on which to run the NumPy-only tests.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
tools=$root/.venv/bin
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"
git clone -q "$root" source
"$tools/python" -m build -q --outdir dist source

install_in_venv() {  # Arguments: interpreter, venv directory, arguments for `pip install`.
    "$1" -m venv "$2"
    "$2/bin/pip" install -q --no-cache-dir "${@:3}"
}

install_in_venv "$tools/python" wheel dist/*.whl
wheel/bin/python source/checks/main_job.py compiled
CC=no-such-compiler install_in_venv "$tools/python" sdist dist/*.tar.gz
sdist/bin/python source/checks/main_job.py interpreted
install_in_venv "$tools/python" git "git+file://$root"
git/bin/python source/checks/main_job.py compiled

cp source/checks/typed_use.py .
"$tools/mypy" --strict --python-executable wheel/bin/python typed_use.py
"$tools/pyright" --pythonpath wheel/bin/python typed_use.py

for python in "$@"; do
    rm -rf suite
    install_in_venv "$python" suite -r source/checks/versions/threaded.txt dist/*.tar.gz
    suite/bin/python --version
    (cd source && ../suite/bin/pytest -n 2 --numpy-only --expect compiled | tail -n 20)
done
