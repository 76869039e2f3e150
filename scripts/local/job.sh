#!/usr/bin/env bash
# Runs the job that a conf describes: sources it, and replaces itself with `job_script CONF`.

# shellcheck source=scripts/lib/common.sh
source "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../lib/common.sh"

if [[ $# == 0 || $1 == -h || $1 == --help ]]; then
    echo "usage: $0 CONF_OR_YAML [name=value ...]"
    echo "Try package/demo/quickstart.conf. docs/options.md lists the names."
    exit $(($# ? 0 : 2))
fi

knover_overrides=()
knover_conf=$1
[[ -e $knover_conf || ! -e $knover_root/$knover_conf ]] || knover_conf=$knover_root/$knover_conf
# shellcheck source=scripts/lib/load_conf.sh
source "$knover_root/scripts/lib/load_conf.sh" "$knover_conf" "${@:2}"
set +eu # whatever the conf has switched on

[[ ${job_script:-} || ! ${yaml_config:-}${run_mode:-} ]] || job_script=$knover_root/scripts/local/run.sh
[[ ${job_script:-} ]] || knover_fail "$knover_conf sets no job_script. Add one, such as job_script=./scripts/single_gpu/train.sh."
knover_script=
for knover_candidate in "$job_script" "$(dirname -- "$knover_conf")/$job_script" "$knover_root/$job_script"; do
    if [[ -f $knover_candidate ]]; then
        [[ $knover_candidate == */* ]] && knover_script=$knover_candidate || knover_script=./$knover_candidate
        break
    fi
done

# Knover's own scripts start code that needs Paddle 2, so ours of the same name stand in for them.
knover_ours=
if [[ /${knover_script:-$job_script} =~ ^/(.*)projects/PLATO-KAG/[^/]+/infer_selection\.sh$ ]]; then
    knover_ours=$knover_root/scripts/local/infer_selection.sh
    knover_checkout=${BASH_REMATCH[1]:-.}
elif [[ /$knover_script =~ ^/(.*)(scripts/(single_gpu|distributed|local)/[^/]+\.sh)$ ]]; then
    knover_ours=$knover_root/${BASH_REMATCH[2]}
    knover_checkout=${BASH_REMATCH[1]:-.}
fi
if [[ -f $knover_ours ]] && { [[ ! $knover_script ]] || knover_is_the_original "$knover_checkout"; }; then
    echo "job_script: $job_script is Knover's, so $knover_ours runs in its place." >&2
    knover_script=$knover_ours
fi

[[ $knover_script ]] || knover_script=$(type -P -- "$job_script") ||
    knover_fail "job_script: there is no file $job_script. Ours are train.sh, evaluate.sh, infer.sh, interact.sh, self_chat.sh and run_server.sh, in scripts/single_gpu and scripts/distributed."
[[ -x $knover_script ]] || knover_fail "job_script: $knover_script is not executable. Run chmod +x on it."

# A user's own script calls plain `python`, and expects it to have knover's requirements.
if knover_find_python requirements.txt && [[ -f ${KNOVER_PYTHON%/*}/../pyvenv.cfg ]]; then
    PATH="${KNOVER_PYTHON%/*}:$PATH"
fi

if ((${#knover_overrides[@]})) || [[ ! $knover_is_clean ]]; then
    # A job script sources its one argument. So that it sees what was seen here, it gets a stand-in.
    [[ $knover_conf == /* ]] || knover_conf=$PWD/${knover_conf#./}
    printf -v knover_stand_in_text 'source %q\nsource' "$knover_root/scripts/lib/common.sh"
    knover_stand_in_text+=$(printf ' %q' "$knover_root/scripts/lib/load_conf.sh" "$knover_conf" "${knover_overrides[@]}")
    knover_no_room="Cannot write a temporary file in ${TMPDIR:-/tmp}. Free some space there, or set TMPDIR to another folder."
    knover_stand_in=$(mktemp "${TMPDIR:-/tmp}/knover-conf.XXXXXX") || knover_fail "$knover_no_room"
    if ! printf '%s\n' "$knover_stand_in_text" >"$knover_stand_in"; then
        rm -f -- "$knover_stand_in"
        knover_fail "$knover_no_room"
    fi
    # The job inherits this pipe. When the job ends, however it ends, the reader removes the file.
    exec 9> >(trap '' INT TERM HUP; exec >/dev/null 2>&1; cat; rm -f -- "$knover_stand_in")
    knover_conf=$knover_stand_in
fi
exec "$knover_script" "$knover_conf"
