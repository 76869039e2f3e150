"""A job's data as its model would see it: counts, lengths, cuts and examples."""

from collections import Counter
from collections.abc import Mapping
from itertools import groupby

from knover.common.errors import counted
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
    as_pieces: list[str] = []
    as_text: list[str] = []
    marked_tokens = 0
    for example in reader:
        tokens, marked = _as_fed(example, options, data.tokenizer, is_training)
        lengths[len(tokens)] += 1
        marked_tokens += len(marked)
        if len(as_text) < _EXAMPLES:
            as_pieces.append(f"Row {example.data_id}: {_pieces(tokens, marked, data.tokenizer)}")
            label = "".join(f" ({name}: {value[:60]})" for name, value in _fields(example).items())
            as_text.append(_printable(f"--- Row {example.data_id}{label}\n{_text(tokens, marked, data.tokenizer)}"))
    reader.report()
    total = sum(length * count for length, count in lengths.items())
    verb = "trained" if is_training else "scored"
    print(
        f"{counted(lengths.total(), 'row')}, {total:,} tokens"
        + (f", {marked_tokens:,} of them {verb}." if marked_tokens else ".")
    )
    print(f"\nTokens in a row (the budgets allow {options.records.total_budget}):")
    print(*_histogram(lengths), sep="\n")
    legend = f"; {_OPEN}these{_CLOSE} are {verb}:" if marked_tokens else ":"
    print(f"\nThe first rows as text{legend}", *as_text, sep="\n")
    print("\nThe same, token by token:", *as_pieces, sep="\n")


def _fields(example: Example) -> Mapping[str, str]:
    return example.dialogue.fields if example.dialogue else {}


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


def _text(tokens: list[int], marked: set[int], tokenizer: Tokenizer) -> str:
    """Each run is decoded after all that precedes it, since a tokenizer may drop the space that starts a text."""
    runs, done = [], 0
    for is_marked, places in groupby(range(len(tokens)), marked.__contains__):
        text = tokenizer.spell(tokens[: max(places) + 1])
        runs.append(_OPEN + text[done:] + _CLOSE if is_marked else text[done:])
        done = len(text)
    return "".join(runs)


def _printable(text: str, kept: str = "\n\t") -> str:
    """Data must not be able to send commands to the terminal."""
    return "".join(char if char.isprintable() or char in kept else ascii(char)[1:-1] for char in text)


def _pieces(tokens: list[int], marked: set[int], tokenizer: Tokenizer) -> str:
    runs = []
    for is_marked, places in groupby(range(len(tokens)), marked.__contains__):
        text = " ".join(tokenizer.pieces_of(tokens[place] for place in places))
        runs.append(_OPEN + text + _CLOSE if is_marked else text)
    return _printable(" ".join(runs), kept="")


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
