# shellcheck shell=bash
# Usage: source launch.sh JOB [CONF [name=value ...]]
# Hands a conf's variables to Python, which knows the options. With no conf, the environment serves.

# shellcheck source=scripts/lib/common.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
[[ $knover_code ]] || knover_find_installed
knover_entry=$knover_code/scripts/$1.py
[[ -f $knover_entry ]] || knover_entry=$knover_code/tools/$1.py
shift
knover_conf=
knover_overrides=()
knover_own_variables=()

if [[ ${1:-} == -h || ${1:-} == --help ]]; then
    knover_need_python requirements.txt
    printf 'usage: %s [CONF [name=value ...]]\nEvery flag below is also a conf variable.\n\n' "$0"
    exec "$KNOVER_PYTHON" "$knover_entry" --help
fi

if (($#)); then
    knover_variables_before=$'\n'$(compgen -v)$'\n'
    # shellcheck source=scripts/lib/load_conf.sh
    source "$knover_root/scripts/lib/load_conf.sh" "$@"
    set +eu # whatever the conf has switched on
    unset IFS
    for knover_name in $(compgen -v); do
        [[ $knover_name == knover_* || $knover_name == BASH* || $knover_name == PIPESTATUS ]] && continue
        [[ $knover_variables_before == *$'\n'$knover_name$'\n'* ]] && continue
        knover_own_variables+=("$knover_name")
        if [[ $(declare -p "$knover_name") == "declare -a"* ]]; then # an array cannot be exported
            knover_elements="${knover_name}[@]"
            knover_text=
            for knover_element in "${!knover_elements}"; do
                knover_text+="'${knover_element//\'/\'\"\'\"\'}' "
            done
            unset "$knover_name"
            declare "$knover_name=$knover_text"
        fi
        export "${knover_name?}"
    done
fi

export KNOVER_CONF=$knover_conf
export KNOVER_CONF_VARIABLES="${knover_own_variables[*]}"
export KNOVER_OVERRIDES="${knover_overrides[*]%%=*}"
knover_need_python requirements.txt
# By its path, because -m would prefer a knover folder in the working directory, such as Knover's own.
exec "$KNOVER_PYTHON" "$knover_entry"
