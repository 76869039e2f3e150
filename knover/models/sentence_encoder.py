"""A transformer whose token states are pooled into one vector for each text."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from knover.data.batch import Sequences
from knover.models.base import DialogueModel
from knover.models.outlines import EncoderOutline
from knover.runtime.tensors import take, tensor


class SentenceEncoder(DialogueModel, EncoderOutline):
    def forward(self, sequences: Sequences) -> Tensor:
        """[sequences, embedding size]"""
        every_token = np.arange(len(sequences.token_ids))
        embeddings = self.transformer.embeddings(sequences)
        hidden = self.transformer.encode(embeddings, sequences.pos_ids, self.layout(sequences), every_token)
        return self.pool(hidden, sequences)

    def logits(self, hidden: Tensor) -> Tensor:
        """There is no head: a back end gives the hidden states, for models/pooling.py."""
        return hidden

    def pool(self, hidden: Tensor, sequences: Sequences) -> Tensor:
        """[tokens, hidden_size] -> [sequences, embedding size]. The first `context_lengths` tokens are left out."""
        hidden = hidden.astype("float32")
        vectors = paddle.concat([_pooled(hidden, sequences, mode) for mode in self.heads.pooling.split(",")], axis=1)
        if self.heads.normalize_embeddings:
            vectors = F.normalize(vectors, axis=1)
        if self.heads.embedding_size:  # as in sentence-transformers, what is left is not normalised again
            vectors = vectors[:, : self.heads.embedding_size]
        return vectors


def _pooled(hidden: Tensor, sequences: Sequences, mode: str) -> Tensor:
    first_pooled = sequences.starts + sequences.context_lengths
    if mode == "cls":
        return take(hidden, first_pooled)
    if mode == "lasttoken":
        return take(hidden, sequences.ends - 1)

    tokens = np.flatnonzero(np.arange(len(hidden)) >= first_pooled[sequences.owners])
    states, owners = take(hidden, tokens), sequences.owners[tokens]
    if mode == "max":
        return paddle.geometric.segment_max(states, tensor(owners))
    weights = np.ones(len(tokens))
    if mode == "weightedmean":
        weights += sequences.pos_ids[tokens]
    totals = np.bincount(owners, weights)
    if mode == "mean_sqrt_len_tokens":
        totals = np.sqrt(totals)
    weights = (weights / totals[owners]).astype(np.float32)
    return paddle.geometric.segment_sum(states * tensor(weights[:, None]), tensor(owners))
