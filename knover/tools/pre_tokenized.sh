#!/usr/bin/env bash
# Raw to tokenized. Flags go to knover.tools.pre_tokenize; with none, it converts the example.
# shellcheck source=scripts/lib/convert.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/../../scripts/lib/convert.sh" pre_tokenize train_tokenized.tsv "$@"
