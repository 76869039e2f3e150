#!/usr/bin/env bash
# Runs the tests, except those marked slow; --all as the first argument includes them.
# Other arguments go to pytest. With none, the suite runs on up to four cores.

# shellcheck source=scripts/lib/common.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/lib/common.sh"
knover_need_python requirements.txt requirements-{data,gguf,dev}.txt
cd "$knover_root" || exit

markers="not slow"
if [[ ${1-} == --all ]]; then
    markers=""
    shift
fi
(($#)) || set -- -n auto --maxprocesses 4 --dist worksteal
exec "$KNOVER_PYTHON" -m pytest -m "$markers" "$@"
