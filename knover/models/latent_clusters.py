"""Clusters of replies, which give Plato's latent values their meaning with latent_assignment=clusters."""

import numpy as np

from knover.config.model_config import ModelConfig
from knover.data.batch import Ints
from knover.models.layers import Module
from knover.models.layout import index_within_group
from knover.runtime.tensors import Floats, take, to_floats


def token_weights(reply_indices: Ints) -> Floats:
    """How much each token counts in its reply: 1, 1/2, 1/3 and so on, scaled to unit length.

    `reply_indices` has the index of each token's reply. The first words count most, since replies that open
    differently go on differently.
    """
    weights = 1 / (1 + index_within_group(reply_indices))
    lengths = np.sqrt(np.bincount(reply_indices, weights**2))
    scaled: Floats = (weights / lengths[reply_indices]).astype(np.float32)
    return scaled


class ReplyClusters(Module):
    """A linear classifier of a reply's tokens. It is fitted once, before training, and no gradient reaches it.

    It does not read the token embeddings, which go on changing, so a reply keeps its cluster for the whole run.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self._shape = [config.vocab_size, config.latent_type_size]
        # Held as a vector, since a matrix would get random starting values and weight decay.
        self.token_scores = self.create_parameter([config.vocab_size * config.latent_type_size], is_bias=True)
        self.bias = self.create_parameter([config.latent_type_size], is_bias=True)

    @property
    def is_fitted(self) -> bool:
        return bool(to_floats(self.token_scores).any())

    def set_fit(self, token_scores: Floats, bias: Floats) -> None:
        """`token_scores` is [vocab_size, clusters], and `bias` is [clusters]."""
        self.token_scores.set_value(token_scores.ravel())
        self.bias.set_value(bias)

    def assign(self, token_ids: Ints, reply_indices: Ints, num_replies: int) -> Ints:
        """[replies]: each reply's cluster."""
        by_token = to_floats(take(self.token_scores.detach().reshape(self._shape), token_ids))  # [tokens, clusters]
        scores = np.tile(to_floats(self.bias), (num_replies, 1))  # [replies, clusters]
        np.add.at(scores, reply_indices, by_token * token_weights(reply_indices)[:, None])
        clusters: Ints = scores.argmax(axis=1)
        return clusters
