"""From token states to one vector for each text, in NumPy. `SentenceEncoder.pool` is its twin for training."""

import numpy as np

from knover.config.embedding_options import EmbeddingOptions
from knover.data.batch import Sequences
from knover.runtime.tensors import Floats


def pool(hidden: Floats, sequences: Sequences, options: EmbeddingOptions) -> Floats:
    """[tokens, hidden_size] -> [sequences, embedding size]. The first `context_lengths` tokens are left out."""
    modes = options.pooling.split(",")
    vectors = np.empty((len(sequences), len(modes) * hidden.shape[1]), np.float32)
    for row, (start, end) in enumerate(zip(sequences.starts + sequences.context_lengths, sequences.ends, strict=True)):
        states, weights = hidden[start:end], 1 + sequences.pos_ids[start:end].astype(np.float32)
        vectors[row] = np.concatenate([_pooled(states, weights, mode) for mode in modes])
    if options.normalize_embeddings:
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    # As in sentence-transformers, what is left is not normalised again.
    return vectors[:, : options.embedding_size or None]


def _pooled(states: Floats, position_weights: Floats, mode: str) -> Floats:
    """[tokens, hidden_size] -> [hidden_size]"""
    vector: Floats
    if mode == "cls":
        vector = states[0]
    elif mode == "lasttoken":
        vector = states[-1]
    elif mode == "max":
        vector = states.max(axis=0)
    elif mode == "weightedmean":
        vector = np.average(states, axis=0, weights=position_weights)
    elif mode == "mean_sqrt_len_tokens":
        vector = states.sum(axis=0) / len(states) ** 0.5
    else:
        vector = states.mean(axis=0)
    return vector
