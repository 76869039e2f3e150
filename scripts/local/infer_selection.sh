#!/usr/bin/env bash
# PlatoKAG's vectors for choosing knowledge: of src_infer_file, and then of knowledge_infer_file.
# Usage: infer_selection.sh CONF

# shellcheck source=scripts/lib/common.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/../lib/common.sh"
(($# == 1)) || knover_fail "usage: job.sh CONF [name=value ...], where CONF sets job_script=$0"

# In a subshell, so that the conf's variables reach the job only from the conf.
conf_value() (
    knover_overrides=()
    knover_wanted=$2
    # shellcheck source=scripts/lib/load_conf.sh
    source "$knover_root/scripts/lib/load_conf.sh" "$1" >/dev/null
    printf '%s' "${!knover_wanted:-}"
)

src_file=$(conf_value "$1" src_infer_file) || exit
knowledge_file=$(conf_value "$1" knowledge_infer_file)
src_name=$(conf_value "$1" src_save_name)
knowledge_name=$(conf_value "$1" knowledge_save_name)
[[ $src_file && $knowledge_file ]] || knover_fail "This job needs src_infer_file and knowledge_infer_file. Set both."
: "${src_name:=src_emb.npy}" "${knowledge_name:=doc_emb.npy}"
[[ ${src_name%.npy} != "${knowledge_name%.npy}" ]] || knover_fail "src_save_name and knowledge_save_name are the same. Change one."

infer=("$knover_root/scripts/distributed/infer.sh" "$1" task=DenseEmbedding)
# In the background, because the shell runs a trap only when it is not waiting in the foreground.
"${infer[@]}" embedding_type=src "infer_file=$src_file" "save_name=$src_name" &
trap 'kill $!; wait $!; exit 143' TERM HUP
trap 'kill $!; wait $!; exit 130' INT
wait $! || exit
exec "${infer[@]}" embedding_type=knowledge "infer_file=$knowledge_file" "save_name=$knowledge_name"
