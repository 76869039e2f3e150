"""Fitting Plato's clusters to a sample of the training replies: spherical k-means, with a bias that evens the sizes."""

import dataclasses
import logging
from contextlib import suppress
from itertools import islice

import numpy as np
import paddle

from knover.common.errors import UserError, counted
from knover.common.seeds import random_stream
from knover.data.batch import Ints, as_ints
from knover.data.batching import sample
from knover.data.dataset import DataSet, Reader
from knover.models.latent_clusters import ReplyClusters, token_weights
from knover.models.unified_transformer import UnifiedTransformer
from knover.runtime.ranks import Ranks
from knover.runtime.tensors import Floats, to_floats

logger = logging.getLogger(__name__)

_ROWS_READ = 65_536
_FILES_READ = 64
_REPLIES_CLUSTERED = 16_384
_ROUNDS = 30
_BIAS_STEPS = 20
_BIAS_RATE = 0.1


def fit_clusters(clusters: ReplyClusters, model: UnifiedTransformer, data: DataSet, ranks: Ranks, seed: int) -> None:
    """Every rank must call this."""
    replies = _sample_replies(data)
    if not replies:  # the trainer reports that
        return
    seen_ids, token_indices = np.unique(np.concatenate(replies), return_inverse=True)
    with paddle.no_grad():
        embeddings = to_floats(model.transformer.embeddings.of_tokens(seen_ids))  # [seen tokens, emb_size]
    embeddings = _unit_rows(embeddings - embeddings.mean(axis=0))

    lengths = as_ints(map(len, replies))
    weights = token_weights(np.repeat(np.arange(len(replies)), lengths))
    ends = np.cumsum(lengths)
    spans = map(slice, ends - lengths, ends)
    vectors = np.array([weights[span] @ embeddings[token_indices[span]] for span in spans])  # [replies, emb_size]

    centres, bias = balanced_k_means(vectors, model.num_latents, random_stream(seed, "clusters"))
    token_scores = np.zeros((model.config.vocab_size, model.num_latents), np.float32)
    token_scores[seen_ids] = embeddings @ centres.T
    # All take the first rank's result, which another kind of CPU might round differently.
    clusters.set_fit(*ranks.broadcast((token_scores, bias)))

    shares = _shares((vectors @ centres.T + bias).argmax(axis=1), model.num_latents)
    logger.info(
        f"Clustered {counted(len(replies), 'training reply', 'training replies')} into {model.num_latents} latent "
        f"values, each with {shares.min():.0%} to {shares.max():.0%} of them."
    )
    if unused := int((shares == 0).sum()):
        logger.warning(
            f"No reply fell into {unused} of the {model.num_latents} clusters, so those latent values will not be "
            "learnt. Lower latent_type_size, or train on more varied replies."
        )


def balanced_k_means(vectors: Floats, count: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """The centres, [count, width], and biases, [count]. A vector's cluster has the highest dot product plus bias."""
    distinct = np.unique(vectors, axis=0)
    centres = _unit_rows(distinct[rng.choice(len(distinct), count, replace=len(distinct) < count)])
    bias = np.zeros(count, np.float32)
    for _ in range(_ROUNDS):
        assigned = (vectors @ centres.T + bias).argmax(axis=1)
        sums = np.eye(count, dtype=np.float32)[assigned].T @ vectors  # [count, width]
        centres = np.where(sums.any(axis=1, keepdims=True), _unit_rows(sums), centres)
        bias = _evening_bias(vectors @ centres.T, bias)
    return centres, bias


def _evening_bias(scores: Floats, bias: Floats) -> Floats:
    """Lower the bias of the clusters that have more than their share. Equal replies cannot be parted, so the steps
    may overshoot, and the most even of them is kept."""
    count, best, best_spread = len(bias), bias, np.inf
    step = _BIAS_RATE * scores.std()
    for _ in range(_BIAS_STEPS):
        excess = count * _shares((scores + bias).argmax(axis=1), count) - 1
        if (spread := float(np.square(excess).sum())) < best_spread:
            best, best_spread = bias, spread
        bias = (bias - step * excess.clip(max=1)).astype(np.float32)
    return best


def _shares(assigned: Ints, count: int) -> Floats:
    return (np.bincount(assigned, minlength=count) / len(assigned)).astype(np.float32)


def _sample_replies(data: DataSet) -> list[Ints]:
    """From the start of each of some files. It does not depend on the batch size or on the number of ranks."""
    paths = sample(data.paths, _FILES_READ)
    data = dataclasses.replace(data, ground=None)  # a reply's cluster does not depend on its passages
    replies = []
    for path in paths:
        with suppress(UserError):  # one of the files may have no rows, and training reports any other fault
            for example in islice(Reader(data, [path], is_quiet=True), _ROWS_READ // len(paths)):
                replies.append(as_ints(example.record.reply_ids))
    return list(sample(replies, _REPLIES_CLUSTERED))


def _unit_rows(matrix: Floats) -> Floats:
    unit: Floats = matrix / np.linalg.norm(matrix, axis=1, keepdims=True).clip(min=1e-12)
    return unit
