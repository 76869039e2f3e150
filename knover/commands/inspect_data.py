"""A job's data as its model would see it: counts, lengths, cuts and examples."""

from collections import Counter
from itertools import groupby

from knover.config.jobs import TRAIN
from knover.config.options import Options
from knover.data.dataset import DataSet, Example, Reader
from knover.data.formats.detection import format_name
from knover.data.tokenizers.base import Tokenizer
from knover.planning.data_plan import MAIN
from knover.planning.job_spec import job_spec
from knover.planning.plan import Plan
from knover.tasks.table import task_spec

_EXAMPLES, _BINS, _BAR_WIDTH = 3, 10, 40
_OPEN, _CLOSE = "\u27e6", "\u27e7"


def run(plan: Plan) -> None:
    for tag, data in plan.data_sets.items():
        formats = sorted({format_name(path, data.reading) for path in data.paths})
        title = job_spec(plan.options).data_option if tag == MAIN else f"valid_file, tag {tag}"
        print(f"\n== {title} ({', '.join(formats)})")
        _describe(data, plan.options, is_training=tag == MAIN and plan.options.job.does(TRAIN))


def _describe(data: DataSet, options: Options, is_training: bool) -> None:
    reader = Reader(data, data.paths)
    lengths: Counter[int] = Counter()
    shown: list[str] = []
    marked_tokens = 0
    for example in reader:
        tokens, marked = _as_fed(example, options, data.tokenizer, is_training)
        lengths[len(tokens)] += 1
        marked_tokens += len(marked)
        if len(shown) < _EXAMPLES:
            shown.append(f"Row {example.data_id}: {_spelt(tokens, marked, data.tokenizer)}")
    reader.report()
    total = sum(length * count for length, count in lengths.items())
    verb = "trained" if is_training else "scored"
    print(
        f"{lengths.total():,} rows, {total:,} tokens"
        + (f", {marked_tokens:,} of them {verb}." if marked_tokens else ".")
    )
    print(f"\nTokens in a row (the budgets allow {options.records.total_budget}):")
    print(*_histogram(lengths), sep="\n")
    print("\nThe first rows, token by token" + (f"; {_OPEN}these{_CLOSE} are {verb}:" if marked_tokens else ":"))
    print(*shown, sep="\n")


def _as_fed(example: Example, options: Options, tokenizer: Tokenizer, is_training: bool) -> tuple[list[int], set[int]]:
    """The tokens, and the places of those that are predicted."""
    record = example.record
    if task_spec(options).generates(options):
        return record.as_prompt(options["tgt_as_prefix"], tokenizer.eos_id).token_ids, set()
    if not task_spec(options).generated_fields:
        return record.token_ids, set()
    marked = set(range(record.reply_start + 1, len(record)))
    if is_training:
        marked.update(
            record.learnt_places(options.step.train_on_inputs, not options.step.last_turn_only, tokenizer.bos_id)
        )
    return record.token_ids, marked


def _spelt(tokens: list[int], marked: set[int], tokenizer: Tokenizer) -> str:
    runs = []
    for is_marked, places in groupby(range(len(tokens)), marked.__contains__):
        text = " ".join(tokenizer.pieces_of(tokens[place] for place in places))
        runs.append(_OPEN + text + _CLOSE if is_marked else text)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in " ".join(runs))


def _histogram(lengths: Counter[int]) -> list[str]:
    width = -(-max(lengths) // _BINS)
    bins: Counter[int] = Counter()
    for length, count in lengths.items():
        bins[(length - 1) // width] += count
    return [
        f"{index * width + 1:>6} to {(index + 1) * width:<5} {bins[index]:>9,} "
        + "#" * -(-_BAR_WIDTH * bins[index] // max(bins.values()))
        for index in range(max(bins) + 1)
    ]
