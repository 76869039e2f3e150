"""What an evaluation asks of a model beyond its losses. The answers go into the rows."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from knover.common.progress import progress_bar
from knover.common.seeds import random_stream
from knover.data.batching import batches, chunks
from knover.data.builders.choice import make_builder
from knover.data.dataset import Example
from knover.data.dialogue import Dialogue, Turn
from knover.decoding.ranking import best_first
from knover.evaluation.metrics import DISTRACTORS
from knover.evaluation.questions import from_other_dialogues
from knover.evaluation.rows import Row
from knover.tasks.base import Task
from knover.tasks.dialog_generation import DialogGeneration

Result = TypeVar("Result")

_ROWS_AT_ONCE = 512


def note_likelihood(task: DialogGeneration, row: Row, example: Example, nats: float) -> None:
    tokenizer, ids = task.tokenizer, tuple(example.record.reply_ids)
    scored = tokenizer.decode(tokenizer.without_ending(ids))
    row.nats, row.tokens, row.has_latent = nats, len(ids), task.model.has_slot or None
    row.is_cut = ids[-1] != tokenizer.eos_id or None
    row.is_lossy = (not row.is_cut and scored.split() != row.reference.split()) or None
    row.bytes = len((scored if row.is_cut else row.reference).encode())


class Probes:
    def __init__(self, task: Task[Any], rows: Sequence[Row], examples: Sequence[Example]) -> None:
        """Each example has its dialogue."""
        self._task = task
        self._rows = rows
        self._examples = examples
        self._dialogues = [example.unplaced or example.dialogue for example in examples if example.dialogue]
        self._builder = make_builder(task.tokenizer, task.options.records)
        self._seed = task.options.run.random_seed

    @property
    def _generator(self) -> DialogGeneration:
        assert isinstance(self._task, DialogGeneration)
        return self._task

    def generate(self) -> None:
        """The replies that inference would write."""
        eos_id = self._task.tokenizer.eos_id
        prompts = [dataclasses.replace(item, record=item.record.as_prompt(False, eos_id)) for item in self._examples]
        for row, found in zip(
            self._rows, self._run("replies", prompts, self._generator.engine.candidates), strict=True
        ):
            row.take_candidates([candidate.to_json() for candidate in best_first(found)])

    def marginalise(self) -> None:
        losses = self._run("latent values", self._examples, self._generator.marginal_losses)
        for row, nats in zip(self._rows, losses, strict=True):
            row.marginal_nats = nats

    def alter_contexts(self) -> None:
        """A row counts for an alteration only if that changes its text."""
        partners = from_other_dialogues(self._rows, self._seed)
        alterations: dict[str, Callable[[int, Dialogue], Dialogue]] = {
            "no_history": lambda _, given: dataclasses.replace(given, context=()),
            "last_turn_only": lambda _, given: dataclasses.replace(given, context=given.context[-1:]),
            "shuffled": lambda index, given: dataclasses.replace(given, context=self._shuffled(index, given.context)),
            "swapped": lambda index, given: dataclasses.replace(
                given, context=self._dialogues[partners[index]].context
            ),
            "no_knowledge": lambda _, given: dataclasses.replace(given, knowledge=None, system=""),
        }
        for kind, alter in alterations.items():
            altered = {index: alter(index, given) for index, given in enumerate(self._dialogues)}
            examples = {index: self._example(index, item) for index, item in altered.items()}
            examples = {index: item for index, item in examples.items() if item.record != self._examples[index].record}
            for index, nats in zip(
                examples, self._run(kind, list(examples.values()), self._generator.reply_losses), strict=True
            ):
                self._rows[index].altered_nats[kind] = nats

    def rank(self, replies: Sequence[Turn]) -> None:
        """`replies` are the whole file's distinct ones, so every reranker meets the same distractors."""
        for indices in chunks(range(len(self._rows)), _ROWS_AT_ONCE):
            pairs = [[self._examples[index], *self._distractors(index, replies)] for index in indices]
            scores = iter(self._run("ranking", [item for own in pairs for item in own], self._task.predict))
            for index, own in zip(indices, pairs, strict=True):
                row = self._rows[index]
                row.pair_score, *row.distractor_scores = (next(scores)["score"] for _ in own)

    def _distractors(self, index: int, replies: Sequence[Turn]) -> list[Example]:
        row, given = self._rows[index], self._dialogues[index]
        if row.label == 0 or not given.reply:
            return []
        rng = random_stream(self._seed, "distractors", row.data_id)
        drawn = (replies[place] for place in rng.choice(len(replies), min(DISTRACTORS + 1, len(replies)), False))
        others = [given.reply._replace(text=turn.text) for turn in drawn if turn.text != given.reply.text]
        return [self._example(index, dataclasses.replace(given, reply=turn)) for turn in others[:DISTRACTORS]]

    def _shuffled(self, index: int, turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
        order = random_stream(self._seed, "turns", self._rows[index].data_id).permutation(len(turns))
        return tuple(turns[place] for place in order)

    def _example(self, index: int, dialogue: Dialogue) -> Example:
        if self._examples[index].unplaced:
            dialogue = self._builder.placed(dialogue, stays=False)
        return Example(self._rows[index].data_id, self._builder.build(dialogue), dialogue)

    def _run(
        self, label: str, examples: Sequence[Example], work: Callable[[Sequence[Example]], Sequence[Result]]
    ) -> list[Result]:
        """In batches by length, which the ranks share."""

        def length(index: int) -> int:
            return len(examples[index].record)

        groups = list(batches(sorted(range(len(examples)), key=length), self._task.options.batches, length))
        with progress_bar(label, total=len(examples), unit="row") as bar:

            def do(group: list[int]) -> Sequence[Result]:
                bar.update(len(group))
                return work([examples[index] for index in group])

            results = self._task.ranks.map(groups, do)
        found = {index: item for pair in zip(groups, results, strict=True) for index, item in zip(*pair, strict=True)}
        return [found[index] for index in range(len(examples))]
