#!/usr/bin/env bash
# shellcheck source=scripts/lib/launch.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/../lib/launch.sh" fit_ranking "$@"
