"""Scoring each evaluated reply beside replies from other rows, for R10@1 and MRR."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from knover.common.errors import counted
from knover.common.seeds import random_stream
from knover.data.batching import chunks
from knover.data.builders.base import RecordBuilder
from knover.data.dataset import Example
from knover.evaluation.rows import DISTRACTORS, Row
from knover.tasks.base import Task
from knover.tasks.variations import dialogue_as_read, with_dialogue

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 512


def rank_among_distractors(task: Task[Any, Any], rows: Sequence[Row], examples: Sequence[Example]) -> None:
    """Distractors come from the whole file, so that every reranker meets the same ones."""
    logger.info(f"ranking_metrics: {counted(len(rows), 'row')}.")
    builder, seed = task.new_builder(), task.options.run.random_seed
    replies = (example.dialogue.reply for example in examples if example.dialogue)
    distinct_texts = list(dict.fromkeys(reply.content for reply in replies if reply))
    for some_rows in chunks(rows, _ROWS_AT_ONCE):
        groups = []
        for row in some_rows:
            example = examples[row.data_id]
            distractors = [] if row.label == 0 else _distractors(example, distinct_texts, builder, seed)
            groups.append([example, *distractors])
        predictions = iter(task.map_in_batches("ranking", [pair for group in groups for pair in group], task.predict))
        for row, group in zip(some_rows, groups, strict=True):
            row.pair_score, *row.distractor_scores = (next(predictions)["score"] for _ in group)


def _distractors(example: Example, texts: Sequence[str], builder: RecordBuilder, seed: int) -> list[Example]:
    dialogue = dialogue_as_read(example)
    if not dialogue.reply:
        return []
    rng = random_stream(seed, "distractors", example.data_id)
    drawn = rng.choice(len(texts), min(DISTRACTORS + 1, len(texts)), replace=False)  # one may be the row's own
    others = [texts[index] for index in drawn if texts[index] != dialogue.reply.content]
    return [
        with_dialogue(example, dataclasses.replace(dialogue, reply=dialogue.reply._replace(content=text)), builder)
        for text in others[:DISTRACTORS]
    ]
