"""Which experts each token goes to. Ties go to the expert with the lower number."""

import math

import numpy as np
import paddle
from paddle import Tensor

from knover.config.model_config import ModelConfig
from knover.data.batch import Ints
from knover.models.layout import Bools, index_within_group
from knover.runtime.tensors import Floats


def choose_experts(scores: Tensor, config: ModelConfig) -> Tensor:
    """From scores, [tokens, experts], to the numbers of the best experts, [tokens, experts per token]."""
    count, groups = config.num_experts_per_token, config.expert_groups_per_token
    if 0 < groups < config.num_expert_groups:
        grouped = scores.reshape([len(scores), config.num_expert_groups, -1])
        # By default, as in Megatron, a group's score is the sum of those of the experts that it would supply.
        best = config.experts_scoring_a_group or max(count // groups, 1)
        group_scores = paddle.topk(grouped, best)[0].sum(axis=2)  # [tokens, groups]
        closed = paddle.full_like(group_scores, -math.inf)
        bias = paddle.put_along_axis(closed, _highest(group_scores, groups), 0.0, axis=1)
        scores = (grouped + bias.unsqueeze(2)).flatten(1)
    return _highest(scores, count)


def within_capacity(chosen: Ints, weights: Floats, config: ModelConfig) -> Bools:
    """For each choice, flattened: whether its expert has room for it."""
    capacity = math.ceil(config.expert_capacity_factor * chosen.size / config.num_experts)
    by_weight = config.expert_drop_policy == "probs"
    order = np.argsort(-weights.ravel(), kind="stable") if by_weight else np.arange(chosen.size)
    is_kept = np.empty(chosen.size, np.bool_)
    is_kept[order] = index_within_group(chosen.ravel()[order]) < capacity
    return is_kept


def _highest(scores: Tensor, count: int) -> Tensor:
    return paddle.argsort(-scores, axis=1, stable=True)[:, :count].contiguous()
