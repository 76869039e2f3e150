"""What an evaluation asks of a generator beyond its losses. The answers go into the rows."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from knover.common.errors import counted
from knover.common.seeds import random_stream
from knover.data.batching import sample
from knover.data.dataset import Example
from knover.data.dialogue import Dialogue
from knover.data.message import alternating
from knover.decoding.ranking import best_first
from knover.evaluation.baselines import from_other_dialogues
from knover.evaluation.rows import Row
from knover.tasks.variations import dialogue_as_read, with_dialogue

if TYPE_CHECKING:
    from knover.tasks.generation.task import DialogGeneration

logger = logging.getLogger(__name__)

_MOST_TURNS_SHUFFLED = 256  # or the time for one long dialogue would grow with the square of its length


def measure_rows(
    task: "DialogGeneration", rows: Sequence[Row], examples: Sequence[Example], reply_losses: Mapping[int, float]
) -> None:
    """`examples` and `reply_losses` are indexed by a row's data_id."""
    if reply_losses:
        for row in rows:
            _note_likelihood(task, row, examples[row.data_id], reply_losses[row.data_id])
    options = task.options
    chosen = sample(rows, options.evaluation.probe_rows)
    probes = {"generation_metrics": _generate, "context_ablation": _alter_contexts, "marginal_likelihood": _marginalise}
    for name, probe in probes.items():
        if options[name] and not options.why_unused(name):
            logger.info(f"{name}: {counted(len(chosen), 'row')}.")
            probe(task, chosen, [examples[row.data_id] for row in chosen])


def _note_likelihood(task: "DialogGeneration", row: Row, example: Example, nats: float) -> None:
    """The flags stay None unless they are true, so that the rows file leaves them out."""
    tokenizer, ids = task.tokenizer, tuple(example.record.reply_ids)
    scored_text = tokenizer.decode(tokenizer.without_ending(ids))
    row.nats, row.tokens = nats, len(ids)
    if task.model.has_latent:
        row.has_latent = True
    if ids[-1] != tokenizer.eos_id:
        row.is_cut = True
        row.bytes = len(scored_text.encode())
        return
    row.bytes = len(row.reference.encode())
    if scored_text.split() != row.reference.split():
        row.is_lossy = True


def _generate(task: "DialogGeneration", rows: Sequence[Row], examples: Sequence[Example]) -> None:
    """Write the replies that inference would write."""
    eos_id = task.tokenizer.eos_id
    prompts = [dataclasses.replace(example, record=example.record.as_prompt(False, eos_id)) for example in examples]
    for row, candidates in zip(rows, task.map_in_batches("replies", prompts, task.engine.candidates), strict=True):
        row.take_candidates([candidate.to_json() for candidate in best_first(candidates)])


def _marginalise(task: "DialogGeneration", rows: Sequence[Row], examples: Sequence[Example]) -> None:
    for row, nats in zip(rows, task.map_in_batches("latent values", examples, task.marginal_losses), strict=True):
        row.marginal_nats = nats


def _alter_contexts(task: "DialogGeneration", rows: Sequence[Row], examples: Sequence[Example]) -> None:
    """Score each reply after an altered input. A row counts for an alteration only if that changes its tokens."""
    seed, builder = task.options.run.random_seed, task.new_builder()
    dialogues = [dialogue_as_read(example) for example in examples]
    partners = from_other_dialogues(rows, seed)

    def shuffled(index: int, given: Dialogue) -> Dialogue:
        turns = given.context[-_MOST_TURNS_SHUFFLED:]
        order = random_stream(seed, "turns", rows[index].data_id).permutation(len(turns))
        return dataclasses.replace(given, context=alternating(turns[place] for place in order))

    alterations: dict[str, Callable[[int, Dialogue], Dialogue]] = {
        "no_history": lambda _, given: dataclasses.replace(given, context=()),
        "last_turn_only": lambda _, given: dataclasses.replace(given, context=alternating(given.context[-1:])),
        "shuffled": shuffled,
        "swapped": lambda index, given: dataclasses.replace(given, context=dialogues[partners[index]].context),
        "no_knowledge": lambda _, given: dataclasses.replace(given, knowledge=None, system=""),
    }
    for kind, alter in alterations.items():
        changed = {}
        for index, example in enumerate(examples):
            altered = with_dialogue(example, alter(index, dialogues[index]), builder)
            if altered.record != example.record:
                changed[index] = altered
        losses = task.map_in_batches(kind, list(changed.values()), task.reply_losses)
        for index, nats in zip(changed, losses, strict=True):
            rows[index].altered_nats[kind] = nats
