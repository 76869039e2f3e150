"""A checkpoint's weights with room for tokens that were added to its tokenizer."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from knover.checkpoint.base import TABLES, VOCAB_AXES, Array, Checkpoint, Reference
from knover.common.regions import Region

CLUSTER_SCORES = "clusters.token_scores"
"""Plato's [vocab_size, clusters] table, which is stored as a vector."""


class GrownCheckpoint(Checkpoint):
    """A new token starts as the mean of the old ones, so that its logit cannot disturb what the model predicts."""

    def __init__(self, original: Checkpoint, vocab_size: int) -> None:
        self._original = original
        self.path = original.path
        self.options = original.options
        self._vocab_size = vocab_size

    @cached_property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:  # type: ignore[override]
        shapes = dict(self._original.shapes)
        for name, axis in VOCAB_AXES.items():
            if name in shapes:
                shape = list(shapes[name])
                shape[axis] = max(shape[axis], self._vocab_size)  # a table may have spare rows already
                shapes[name] = tuple(shape)
        if CLUSTER_SCORES in shapes:
            shapes[CLUSTER_SCORES] = (shapes[TABLES["vocab_size"]][0] * shapes["clusters.bias"][0],)
        return shapes

    def __str__(self) -> str:
        return str(self._original)

    def weight(self, name: str) -> Array:
        weight = self._original.weight(name)
        if weight.shape == self.shapes[name]:
            return weight
        if name == CLUSTER_SCORES:
            return resized_cluster_scores(self._original, self.shapes[TABLES["vocab_size"]][0])
        axis = VOCAB_AXES[name]
        mean = weight.mean(axis, dtype=np.float64, keepdims=True).astype(np.float32)
        num_added = self.shapes[name][axis] - weight.shape[axis]
        return np.concatenate([weight, np.repeat(mean, num_added, axis)], axis)

    def weight_part(self, name: str, region: Region) -> Array:
        if self.shapes[name] == self._original.shapes[name]:
            return self._original.weight_part(name, region)
        return super().weight_part(name, region)

    def reference(self) -> Reference:
        return self._original.reference()

    def verify(self, for_resuming: bool) -> None:
        self._original.verify(for_resuming)

    def stored_name(self, name: str) -> str:
        return self._original.stored_name(name)


def resized_cluster_scores(checkpoint: Checkpoint, vocab_size: int) -> Array:
    """A new token counts for no cluster, like any token that the clustered replies did not have."""
    size = vocab_size * checkpoint.shapes["clusters.bias"][0]
    scores = checkpoint.weight(CLUSTER_SCORES)[:size]
    return np.pad(scores, (0, size - len(scores)))


def with_token_delta(name: str, weight: Array, delta: Array) -> Array:
    """The named token table or output layer, with `delta` added to its last tokens."""
    merged = weight.copy()
    by_token = np.moveaxis(merged, VOCAB_AXES[name], 0)  # a view, [vocab_size, emb_size]
    by_token[-len(delta) :] += delta
    return merged
