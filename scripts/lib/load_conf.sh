# shellcheck shell=bash
# Usage: source load_conf.sh CONF [name=value ...]
# Sources the conf into the calling shell. Not a function, in which `declare` would make locals.

knover_conf=$1
shift
[[ -r $knover_conf && ! -d $knover_conf ]] || knover_fail "There is no conf $knover_conf. Check the path."
[[ $knover_conf == */* ]] || knover_conf=./$knover_conf
for knover_override in "$@"; do
    [[ $knover_override =~ ^[A-Za-z_][A-Za-z0-9_]*= ]] ||
        knover_fail "After the conf, write name=value, as in batch_size=16, not $knover_override."
    knover_overrides+=("$knover_override")
done

knover_apply_overrides() {
    local override
    for override in ${knover_overrides[@]+"${knover_overrides[@]}"}; do
        unset "${override%%=*}"
        export "${override?}"
    done
}

# The text without what editors add: UTF-16, a byte order mark, and CRLF or CR line ends.
knover_clean_text() {
    case $(od -An -tx1 -N2 "$1" | tr -d ' \n') in
        fffe | feff) iconv -f UTF-16 -t UTF-8 "$1" ;;
        *) cat "$1" ;;
    esac | LC_ALL=C sed -e $'1s/^\xef\xbb\xbf//' -e $'s/\r$//' | LC_ALL=C tr '\r' '\n'
}

case $knover_conf in
    *.[yY][aA][mM][lL] | *.[yY][mM][lL]) knover_is_yaml=yes knover_text=$(printf 'yaml_config=%q' "$knover_conf") ;;
    *) knover_is_yaml='' knover_text=$(knover_clean_text "$knover_conf") ;;
esac
if ! knover_syntax_error=$(bash -n <<<"$knover_text" 2>&1); then
    knover_fail "$knover_conf is not valid shell: ${knover_syntax_error#bash: }"
fi
knover_is_clean=
if [[ ! $knover_is_yaml && $knover_text == "$(tr -d '\0' <"$knover_conf")" ]]; then knover_is_clean=yes; fi

# To the shell, `lr = 0.1` is a command that fails. The job must not go on with lr unset.
knover_check_failure() {
    local status=$1 command=$2
    if ((status >= 126)) && [[ $command =~ ^[A-Za-z_][A-Za-z0-9_]*\ *= && ! $command =~ \$\(|\` ]]; then
        knover_fail "$knover_conf: cannot read $command. Write name=value, with no spaces around = and with quotes around a value that has spaces."
    elif [[ $command =~ ^(source|\.)\ +(.*) ]]; then
        eval "set -- ${BASH_REMATCH[2]}"
        [[ $1 != */* || -r $1 ]] || knover_fail "$knover_conf: cannot source $1. Check the path, which is relative to the working directory."
    fi
}
trap 'knover_check_failure $? "$BASH_COMMAND"' ERR
knover_folder_before=$PWD

# An override holds from the first line to the last, so that variables made from it follow it.
knover_apply_overrides
set -T
trap knover_apply_overrides DEBUG
if [[ $knover_is_clean ]]; then
    # shellcheck disable=SC1090
    source "$knover_conf"
else
    eval "$knover_text"
fi
trap - DEBUG ERR
set +T
knover_apply_overrides
[[ $PWD == "$knover_folder_before" || $knover_conf == /* ]] || knover_conf=$knover_folder_before/$knover_conf
