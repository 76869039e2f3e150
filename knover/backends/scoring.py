"""Scores of whole sequences, on any back end."""

from collections.abc import Sequence

import numpy as np

from knover.backends.base import Backend, Pass
from knover.config.data_options import BatchOptions
from knover.data.batch import Batch, Sequences
from knover.data.batching import batches
from knover.data.record import Record
from knover.models.layout import Bools
from knover.models.outlines import GeneratorOutline, RerankerOutline
from knover.runtime.tensors import Floats


def pair_scores(model: RerankerOutline, backend: Backend, records: Sequence[Record]) -> list[float]:
    """The probability that each reply fits."""
    scores: list[float] = []
    for group in batches(records, BatchOptions(in_tokens=True, batch_size=backend.tokens_per_pass), len):
        sequences = Sequences.of(group)
        logits = backend.logits(Pass(sequences, *model.layout(sequences))).astype(np.float64)
        with np.errstate(invalid="ignore"):
            scores += np.exp(logits[:, 1] - np.logaddexp(*logits.T)).astype(np.float32).tolist()
    return scores


def label_scores(model: GeneratorOutline, backend: Backend, batch: Batch, latent_id: int = 0) -> tuple[Floats, Bools]:
    """For each label, its negative log-probability and whether it is the likeliest token."""
    latent_ids = np.full(len(batch.sequences), latent_id)
    logits = backend.logits(Pass.with_latents(model, batch.sequences, batch.label_places, latent_ids))
    # logits: [labels, vocab_size]
    is_likeliest = logits.argmax(axis=1) == batch.label_ids
    logits -= logits.max(axis=1, keepdims=True)
    chosen = logits[np.arange(len(logits)), batch.label_ids]
    return np.log(np.exp(logits, out=logits).sum(axis=1)) - chosen, is_likeliest
