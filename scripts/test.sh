#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest; with none, the whole suite runs on all cores.

# shellcheck source=scripts/lib/common.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/lib/common.sh"
knover_need_python requirements.txt requirements-dev.txt
cd "$knover_root" || exit
(($#)) || set -- -n auto --maxprocesses 4
exec "$KNOVER_PYTHON" -m pytest "$@"
