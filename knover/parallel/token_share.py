"""Dividing a batch's tokens between context-parallel ranks, and trading tokens for heads around attention."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from knover.data.batch import Ints
from knover.models.layout import index_within_group
from knover.parallel.collectives import all_gather, all_to_all
from knover.runtime.ranks import Ranks
from knover.runtime.tensors import tensor


class TokenShare:
    """This rank's rows of a tensor that has one for each token.

    All ranks have `size` rows. One that is short repeats the whole tensor's first row, and nothing reads the result.
    """

    def __init__(self, holders: Ints, ranks: Ranks, unlike_size: int = 0) -> None:
        """`holders` has each token's rank. `size` will differ from `unlike_size`."""
        self.num_tokens, self.num_ranks = len(holders), ranks.degrees.cp
        self.size = int(np.bincount(holders).max())
        if self.size == unlike_size:
            self.size += 1
        places = holders * self.size + index_within_group(holders)  # among all ranks' rows, one rank after another
        tokens = np.zeros(self.num_ranks * self.size, np.int64)
        tokens[places] = np.arange(len(holders))
        self.tokens: Ints = tokens.reshape(self.num_ranks, self.size)[ranks.cp_index]
        """The token in each of this rank's rows."""
        self._mesh = ranks.mesh("cp")
        self._own_tokens, self._all_tokens, self._places = tensor(self.tokens), tensor(tokens), tensor(places)

    def take(self, whole: Tensor) -> Tensor:
        """[tokens, ...] -> [size, ...]"""
        return paddle.gather(whole, self._own_tokens)

    def gather(self, own: Tensor) -> Tensor:
        """[size, ...] -> [tokens, ...]"""
        return self.by_token(all_gather(own, self._mesh))

    def by_token(self, by_rank: Tensor) -> Tensor:
        """[ranks * size, ...] -> [tokens, ...]"""
        return paddle.gather(by_rank, self._places)

    def by_rank(self, by_token: Tensor) -> Tensor:
        """[tokens, ...] -> [ranks * size, ...]"""
        return paddle.gather(by_token, self._all_tokens)


class HeadsOfRanks(NamedTuple):
    """For each rank, the numbers of the heads that it attends with."""

    query: list[Ints]
    key_value: list[Ints]


def divide_heads(heads: int, kv_heads: int, num_ranks: int) -> HeadsOfRanks:
    """Each rank gets a run of query heads, and the key-value heads that they use.

    A kernel wants groups of one size. Where a run cuts a group, the groups get smaller and key-value heads repeat.
    """
    group_size = heads // kv_heads
    divided = HeadsOfRanks([], [])
    for first, end in pairwise(heads * rank // num_ranks for rank in range(num_ranks + 1)):
        divided.query.append(np.arange(first, end))
        divided.key_value.append(np.arange(first, end, math.gcd(group_size, first, end)) // group_size)
    return divided


class HeadExchange:
    """Moves between all the heads of this rank's tokens, and this rank's heads of all the tokens."""

    def __init__(self, share: TokenShare, heads_of_ranks: list[Ints], group: Any) -> None:
        self._share, self._group = share, group
        self._num_heads = int(heads_of_ranks[-1][-1]) + 1
        # A row that travels is one head of one token.
        first_rows = np.arange(share.size)[:, None] * self._num_heads
        blocks = [(first_rows + heads).ravel() for heads in heads_of_ranks]
        self._counts = np.tile([len(block) for block in blocks], (share.num_ranks, 1))  # [senders, receivers]
        sent_rows = np.concatenate(blocks)
        self._sent_rows, self._returned_rows = tensor(sent_rows), tensor(np.argsort(sent_rows))

    def to_own_heads(self, states: Tensor) -> Tensor:
        """[own tokens, heads, head size] -> [tokens, own heads, head size]"""
        share, head_size = self._share, states.shape[2]
        received = all_to_all(paddle.gather(states.flatten(0, 1), self._sent_rows), self._counts, self._group)
        return share.by_token(received.reshape([share.num_ranks * share.size, -1, head_size]))

    def to_own_tokens(self, states: Tensor) -> Tensor:
        """The inverse, for heads that do not repeat."""
        received = all_to_all(self._share.by_rank(states).flatten(0, 1), self._counts.T, self._group)
        return paddle.gather(received, self._returned_rows).reshape([self._share.size, self._num_heads, -1])
