# shellcheck shell=bash disable=SC2034
# Usage: source common.sh CORPUS_FOLDER
# What the DailyDialog recipes share. docs/results.md says where to get the corpus, which is non-commercial.

corpus=$1
[[ -d $corpus ]] || knover_fail "Name the folder that holds DailyDialog, as in corpus=data/dailydialog. See docs/results.md."
work_dir=${work_dir:-./output/dailydialog}

# The first file under the corpus folder that has one of these names, gzipped or not.
corpus_file() {
    local name found
    for name in "$@"; do
        found=$(find -L "$corpus" -type f \( -name "$name" -o -name "$name.gz" \) | sort | head -n 1)
        [[ $found ]] && printf '%s' "$found" && return
    done
    printf '%s' "$corpus/$name"
}

train_split=$(corpus_file dialogues_train.txt)
valid_split=$(corpus_file valid_no_overlap.tsv dialogues_validation.txt)
test_split=$(corpus_file dialogues_test.txt)

# DailyDialog++ has five good replies, five random ones and five adversarial ones for each context.
plus_dev=$(corpus_file dev.json dev.jsonl)
plus_test=$(corpus_file test.json test.jsonl)
