# shellcheck shell=bash
# Usage: source load_conf.sh CONF [name=value ...]
# Sources the conf into the calling shell. Not a function, in which `declare` would make locals.

knover_conf=$1
shift
[[ -r $knover_conf && ! -d $knover_conf ]] || knover_fail "There is no conf $knover_conf. Check the path."
[[ $knover_conf == */* ]] || knover_conf=./$knover_conf

# Whether some text may hold a key or a password. Errors end up in logs, so they never quote such text.
knover_is_secret() {
    local pattern='(api[-_]?key|API[-_]?KEY|_token|_TOKEN|secret|SECRET|password|PASSWORD)([^A-Za-z]|$)'
    [[ $1 =~ $pattern ]]
}

for knover_override in "$@"; do
    if [[ ! $knover_override =~ ^[A-Za-z_][A-Za-z0-9_]*= ]]; then
        knover_is_secret "$*" && knover_fail "After the conf, write name=value, as in batch_size=16, with no spaces around =."
        knover_fail "After the conf, write name=value, as in batch_size=16, not $knover_override."
    fi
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
# Through a pipe, because a here-string may need room in TMPDIR.
if ! knover_syntax_error=$(printf '%s\n' "$knover_text" | bash -n 2>&1); then
    if knover_is_secret "$knover_text"; then # bash quotes the faulty line
        [[ $knover_syntax_error =~ [0-9]+ ]]
        knover_fail "$knover_conf is not valid shell, at line ${BASH_REMATCH[0]}. Put quotes around a value that has brackets or spaces, and close each quote."
    fi
    knover_fail "$knover_conf is not valid shell: ${knover_syntax_error#bash: }"
fi
knover_is_clean=
if [[ ! $knover_is_yaml && $knover_text == "$(tr -d '\0' <"$knover_conf")" ]]; then knover_is_clean=yes; fi

knover_refuse_assignment() {
    local command=$1 name
    if knover_is_secret "$command"; then
        name=${command#export }
        command="the line that sets ${name%%[^A-Za-z0-9_]*}"
    fi
    knover_fail "$knover_conf: cannot read $command. Write name=value, with no spaces around = and with quotes around a value that has spaces."
}

# To the shell, `lr = 0.1` and `lr: 0.1` are commands that fail. The job must not go on with lr unset.
knover_check_failure() {
    local status=$1 command=$2
    if ((status >= 126)) && [[ $command =~ ^[A-Za-z_][A-Za-z0-9_]*\ *[=:] && ! $command =~ \$\(|\` ]]; then
        knover_refuse_assignment "$command"
    elif [[ $command =~ ^export\ +[A-Za-z_][A-Za-z0-9_]*\ += ]]; then
        knover_refuse_assignment "$command"
    elif [[ $command =~ ^(source|\.)\ +(.*) ]]; then
        eval "set -- ${BASH_REMATCH[2]}"
        [[ $1 != */* || -r $1 ]] || knover_fail "$knover_conf: cannot source $1. Check the path, which is relative to the working directory."
    fi
}

# Bash would run the KEY of `api_key= KEY` as a command, and name it in its own error. So this looks before a line runs.
# It uses globs, because a regular expression would overwrite the conf's own BASH_REMATCH.
knover_check_key() {
    local command=$1 value next_word
    case $command in
        "export api_key "*=* | "export api_key= "*) knover_refuse_assignment "$command" ;;
        api_key=*" "*)
            value=${command%% *}
            next_word=${command#* }
            next_word=${next_word%% *}
            [[ $value == *[\"\'\$\`\\]* ]] && return 0 # the space may be part of the value
            [[ $next_word == [A-Za-z_]*=* && ${next_word%%=*} != *[^A-Za-z0-9_]* ]] && return 0 # a second assignment
            knover_refuse_assignment "$command"
            ;;
    esac
}
trap 'knover_check_failure $? "$BASH_COMMAND"' ERR
knover_folder_before=$PWD

# An override holds from the first line to the last, so that variables made from it follow it.
knover_apply_overrides
set -T
trap 'knover_check_key "$BASH_COMMAND"; knover_apply_overrides' DEBUG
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
