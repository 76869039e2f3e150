#!/usr/bin/env bash
# The job script of quickstart.conf: five of the demo's confs, one after the other.

demo=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=scripts/lib/common.sh
source "$demo/../../scripts/lib/common.sh"
knover_overrides=()
# shellcheck source=package/demo/quickstart.conf
source "${1:-$demo/quickstart.conf}"
knover_need_python requirements.txt

folder=${demo_dir:-$save_path}
overrides=()
for override in ${knover_overrides[@]+"${knover_overrides[@]}"}; do
    [[ $override == save_path=* ]] || overrides+=("$override")
done
unset save_path

# Usage: step TITLE CONF [name=value ...]
step() {
    printf '\n== %s (package/demo/%s)\n' "$1" "$2"
    # In the background, because the shell runs a trap only when it is not waiting in the foreground.
    "$knover_root/scripts/local/job.sh" "$demo/$2" "${@:3}" "demo_dir=$folder" &
    trap 'kill $!; wait $!; exit 143' TERM
    trap 'kill $!; wait $!; exit 130' INT
    wait $! || exit
}

# A tokenizer, an architecture or prepared data of your own take the place of the first step.
new_model=()
if [[ -z ${vocab_path:-}${config_path:-}${data_format:-} ]]; then
    tokenizer=$folder/quickstart_tokenizer
    rm -rf -- "$tokenizer"
    step "Building a tokenizer" tokenizer.conf "save_path=$tokenizer" ${train_file:+"input_file=$train_file"} \
        ${encoding:+"encoding=$encoding"} ${field_names:+"field_names=$field_names"}
    new_model=("vocab_path=$tokenizer/vocab.txt" "spm_model_file=$tokenizer/spm.model" "config_path=$demo/quickstart.json")
fi
set -- ${overrides[@]+"${overrides[@]}"}
step "Training a generator" train.conf ${new_model[@]+"${new_model[@]}"} "$@"
step "Training a reranker" nsp_train.conf "$@"
step "Replying to the test file, with 20 samples and reranking" infer.conf "$@"
head -n 3 "$folder/inference/inference_output.txt"
step "The model talks to itself" self_chat.conf "$@"

chat=("$knover_root/scripts/local/job.sh" "$demo/interact.conf")
[[ $(pwd -P) != "$knover_root" ]] || chat=(./scripts/local/job.sh package/demo/interact.conf)
[[ $folder == ./output/demo ]] || chat+=("demo_dir=$folder")
printf '\nThis model has seen only 140 short dialogues. It knows their words and phrases, and makes little sense. To chat with it:\n\n '
printf ' %q' "${chat[@]}"
printf '\n'
