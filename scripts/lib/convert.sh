# shellcheck shell=bash
# Usage: source convert.sh TOOL EXAMPLE_OUTPUT [--flag value ...]
# Runs a data tool. With no flags it converts the example; with no tokenizer it uses the shipped one.

# shellcheck source=scripts/lib/common.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
knover_tool=$1
knover_example_output=$2
shift 2
(($#)) || set -- --input_file "$knover_root/data/example/train.tsv" --output_file "$knover_root/data/example/$knover_example_output"
if [[ ! " $* " =~ \ (--vocab_path|--init_params|--init_pretraining_params|--help|-h)[\ =] ]]; then
    echo "Using the tokenizer in package/dialog_en. For another, pass --vocab_path and --spm_model_file." >&2
    set -- --vocab_path "$knover_root/package/dialog_en/vocab.txt" --spm_model_file "$knover_root/package/dialog_en/spm.model" "$@"
fi
knover_need_python requirements.txt
exec "$KNOVER_PYTHON" "$knover_code/tools/$knover_tool.py" "$@"
