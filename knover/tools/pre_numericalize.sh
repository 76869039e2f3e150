#!/usr/bin/env bash
# Raw to numerical. Flags go to knover.tools.pre_numericalize; with none, it converts the example.
# shellcheck source=scripts/lib/convert.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/../../scripts/lib/convert.sh" pre_numericalize train.numerical.tsv "$@"
