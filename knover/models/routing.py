"""Which experts each token goes to."""

import math

import numpy as np

from knover.config.model_config import ModelConfig
from knover.data.batch import Ints
from knover.models.layout import Bools, index_within_group
from knover.runtime.tensors import Floats


def choose_experts(scores: Floats, config: ModelConfig) -> Ints:
    """From [tokens, experts] to [tokens, experts for each token]."""
    count, groups = config.num_experts_per_token, config.expert_groups_per_token
    if 0 < groups < config.num_expert_groups:
        grouped = scores.reshape(len(scores), config.num_expert_groups, -1)
        # As in Megatron: a group is worth the experts that it would supply.
        worth = np.sort(grouped, axis=2)[:, :, -max(count // groups, 1) :].sum(axis=2)
        is_open = np.zeros(worth.shape, np.bool_)
        np.put_along_axis(is_open, _highest(worth, groups), True, axis=1)
        scores = np.where(is_open[:, :, None], grouped, -np.inf).reshape(scores.shape)
    return _highest(scores, count)


def within_capacity(chosen: Ints, weights: Floats, config: ModelConfig) -> Bools:
    """For each choice, flattened: whether its expert has room for it."""
    capacity = math.ceil(config.expert_capacity_factor * chosen.size / config.num_experts)
    by_weight = config.expert_drop_policy == "probs"
    order = np.argsort(-weights.ravel(), kind="stable") if by_weight else np.arange(chosen.size)
    is_kept = np.empty(chosen.size, np.bool_)
    is_kept[order] = index_within_group(chosen.ravel()[order]) < capacity
    return is_kept


def _highest(scores: Floats, count: int) -> Ints:
    return np.argsort(-scores, axis=1, kind="stable")[:, :count]
