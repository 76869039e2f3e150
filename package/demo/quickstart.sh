#!/usr/bin/env bash
# The job script of quickstart.conf: four of the demo's confs, one after the other.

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

step() {
    printf '\n== %s (package/demo/%s)\n' "$1" "$2"
    # In the background, because the shell runs a trap only when it is not waiting in the foreground.
    "$knover_root/scripts/local/job.sh" "$demo/$2" ${overrides[@]+"${overrides[@]}"} "demo_dir=$folder" &
    trap 'kill $!; wait $!; exit 143' TERM
    trap 'kill $!; wait $!; exit 130' INT
    wait $! || exit
}

step "1 of 4: training a generator" train.conf
step "2 of 4: training a reranker" nsp_train.conf
step "3 of 4: replying to the test file, with 20 samples and reranking" infer.conf
head -n 3 "$folder/inference/inference_output.txt"
step "4 of 4: the model talks to itself" self_chat.conf

chat=("$knover_root/scripts/local/job.sh" "$demo/interact.conf")
[[ $(pwd -P) != "$knover_root" ]] || chat=(./scripts/local/job.sh package/demo/interact.conf)
[[ $folder == ./output/demo ]] || chat+=("demo_dir=$folder")
printf '\nThis model has seen only 140 short dialogues, and mostly recites them. To chat with it:\n\n '
printf ' %q' "${chat[@]}"
printf '\n'
