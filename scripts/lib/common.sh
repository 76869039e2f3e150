# shellcheck shell=bash
# Shared by every script. All its names start with knover_, to stay clear of a conf's own.

knover_root=$(CDPATH='' cd -P -- "$(dirname -- "${BASH_SOURCE[0]}")/../.." && pwd)

export KNOVER_ROOT=$knover_root

# A checkout has the code beside these scripts. Otherwise it is installed, and they came with it.
knover_code=$knover_root/knover
[[ -d $knover_code/scripts ]] || knover_code=
if [[ $knover_code && :${PYTHONPATH:-}: != *":$knover_root:"* ]]; then
    export PYTHONPATH="$knover_root${PYTHONPATH:+:$PYTHONPATH}"
fi

knover_fail() {
    printf 'error: %s\n' "$*" >&2
    exit 2
}

# Whether a folder is a checkout of the original Knover. knover/common/paths.py has the same test.
knover_is_the_original() {
    [[ -f $1/knover/scripts/train.py && ! -f $1/scripts/lib/launch.sh ]]
}

# Sets KNOVER_PYTHON and knover_code. `knover init` notes its own Python in scripts/lib/python.
knover_find_installed() {
    local candidate
    for candidate in "${KNOVER_PYTHON:-}" "$(cat "$knover_root/scripts/lib/python" 2>/dev/null)" python3 python; do
        candidate=$(command -v "$candidate") || continue
        if knover_code=$("$candidate" -c 'import os, sys; sys.path[:] = filter(None, sys.path); import knover; print(os.path.dirname(knover.__file__))' 2>/dev/null); then
            export KNOVER_PYTHON=$candidate
            return 0
        fi
    done
    knover_fail "No Python here has knover installed. Activate its environment, or set KNOVER_PYTHON."
}

# Sets KNOVER_PYTHON to a Python that has the given requirement files' packages, if there is one:
# the one on PATH, or else the checkout's .venv.
knover_find_python() {
    local candidate
    [[ $knover_code ]] || { knover_find_installed; return; }
    [[ -z ${KNOVER_PYTHON:-} ]] || return 0
    for candidate in python3 python "$knover_root/.venv/bin/python"; do
        if command -v "$candidate" >/dev/null && "$candidate" "$knover_root/scripts/lib/environment.py" check "$@" 2>/dev/null; then
            KNOVER_PYTHON=$(command -v "$candidate")
            export KNOVER_PYTHON
            return 0
        fi
    done
    return 1
}

# The same, but installs into .venv where no Python will do.
knover_need_python() {
    local base
    knover_find_python "$@" && return 0
    base=$(command -v python3 || command -v python) || knover_fail "There is no python3 on PATH. Install Python 3.10 to 3.13."
    "$base" "$knover_root/scripts/lib/environment.py" install "$@" </dev/null >&2 || exit 2
    export KNOVER_PYTHON="$knover_root/.venv/bin/python"
}
