#!/bin/sh
# Install this checkout into the environment in the folder $1, unless that has been done.
# A conda environment is used as it is. Any other is made if need be, from $PYTHON if that is set.
set -eu
env=$1
python=$env/bin/python
mark=$env/.fedlib-$(pwd -P | cksum | cut -d ' ' -f 1)  # several checkouts can share an environment

stop() { echo "$*" >&2; exit 2; }
version() { "$1" -c 'import platform; print(platform.python_version())' 2>/dev/null || echo missing; }
new_enough() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }
has() { "$1" -c "import $2" 2>/dev/null; }

# Here and below, `set --` fills "$@", which is the only list that a plain shell has.
make_environment() {
    without_venv=
    if [ -n "${PYTHON:-}" ]; then
        set -- "$PYTHON"
    else
        set -- python3 python3.11 python3.12 python3.13 python3.14 python
    fi
    for candidate; do
        new_enough "$candidate" || continue
        if has "$candidate" ensurepip; then
            "$candidate" -m venv --clear "$env"
            return
        fi
        without_venv=$candidate
    done
    [ -z "$without_venv" ] || stop "$without_venv cannot make an environment. On Debian or Ubuntu, run: sudo apt install python3-venv"
    stop "fedlib needs Python 3.11 or later, and $1 is $(version "$1"). Install one, and add PYTHON=/path/to/python to this command."
}

if [ -n "${PYTHON:-}" ] && [ ! -d "$env/conda-meta" ] && new_enough "$python" && has "$python" pip; then
    [ "$(version "$PYTHON")" = "$(version "$python")" ] ||
        stop "$env has Python $(version "$python"), and $PYTHON is $(version "$PYTHON"). Delete $env, or leave PYTHON out."
fi
if [ -e "$mark" ] && [ -x "$python" ] && [ -z "$(find pyproject.toml -newer "$mark")" ]; then
    exit 0
fi

if [ -d "$env/conda-meta" ]; then
    new_enough "$python" || stop "fedlib needs Python 3.11 or later, and $env has $(version "$python"). Make it from environment.yml."
    set -- --no-deps --no-build-isolation --editable .
else
    { new_enough "$python" && has "$python" pip; } || make_environment
    set -- --editable ".[test,dask,femnist]"
fi
echo "Installing fedlib into $env. PyTorch is large, so the first time takes some minutes." >&2
"$python" -m pip install --quiet "$@"
rm -f "$env"/.fedlib-*
touch "$mark"
