"""Each rank holds some of every mixture's experts. A token travels to its experts' ranks, and their outputs return.

A rank routes its own batch, so the capacity and the balancing loss are what they are under data parallelism.
"""

from functools import partial
from typing import Any

import numpy as np
from paddle import Tensor, nn

from knover.data.batch import Ints
from knover.models.base import DialogueModel
from knover.models.experts import DROPPED, RoutedExperts
from knover.models.narrow_weights import named_weights
from knover.parallel.collectives import all_to_all
from knover.runtime import kernels
from knover.runtime.dist_tensors import all_gather_rows, all_reduce_sum
from knover.runtime.ranks import Ranks
from knover.runtime.tensors import requiring_grad, take, tensor


class Elsewhere(nn.Layer):
    """Keeps the place of an expert that another rank holds, so that the others keep their names."""


def split_experts(model: DialogueModel, ranks: Ranks) -> None:
    """Call it before the weights are loaded. Rank r of the ep axis keeps the r-th run of consecutive experts."""
    shapes = {name: tuple(weight.shape) for name, weight in named_weights(model).items()}
    num_held = model.config.num_experts // ranks.degrees.ep
    group = ranks.group("ep")
    for experts in routed_experts(model):
        for number in range(len(experts)):
            if number // num_held != ranks.ep_index:
                experts[number] = Elsewhere()
        experts.dispatch = partial(_dispatch, experts, ranks, group)
    held = named_weights(model)
    model.weights_elsewhere |= {name: shape for name, shape in shapes.items() if name not in held}


def routed_experts(model: DialogueModel) -> list[RoutedExperts]:
    return [layer for layer in model.transformer.sublayers() if isinstance(layer, RoutedExperts)]


def is_expert_weight(name: str) -> bool:
    return name.startswith("transformer.layers.") and ".mlp.experts." in name


def _dispatch(experts: RoutedExperts, ranks: Ranks, group: Any, hidden: Tensor, chosen: Ints) -> Tensor:
    """What `experts.run` would return if this rank held them all."""
    dtype: Any = kernels.autocast_dtype() or hidden.dtype  # what the experts compute in, and so what travels
    num_ranks, own_rank = ranks.degrees.ep, ranks.ep_index
    num_held = len(experts) // num_ranks
    if ranks.is_work_replicated:  # a sum also gives all ranks the same bits, so that they decode the same tokens
        outputs = experts.run(hidden, np.where(chosen // num_held == own_rank, chosen, DROPPED))
        return all_reduce_sum(outputs.astype(dtype), ranks.mesh("ep"))

    # Each receiver has a bin for each of its experts, and a last bin with one spare row, which comes back as zeros.
    # So no message is empty, and a rank whose experts nobody chose still takes part in the backward pass.
    choices = np.flatnonzero(chosen.ravel() != DROPPED)
    receivers, places = np.divmod(chosen.ravel()[choices], num_held)
    bins = np.append(receivers * (num_held + 1) + places, np.arange(num_ranks) * (num_held + 1) + num_held)
    tokens = np.append(choices // chosen.shape[1], np.zeros(num_ranks, np.int64))
    order = np.argsort(bins, kind="stable")

    bin_sizes: Ints = all_gather_rows(tensor(np.bincount(bins)[None]), ranks.mesh("ep")).numpy()
    bin_sizes = bin_sizes.reshape(num_ranks, num_ranks, num_held + 1)  # [senders, receivers, bins]
    counts = bin_sizes.sum(axis=2)
    own_bins = np.append(own_rank * num_held + np.arange(num_held), DROPPED)
    expert_of_row = np.repeat(np.tile(own_bins, num_ranks), bin_sizes[:, own_rank].ravel())

    # Under LoRA, `hidden` may need no gradient. A rank whose adapters got no token would skip the backward exchange.
    received = all_to_all(take(requiring_grad(hidden).astype(dtype), tokens[order]), counts, group)
    outputs = experts.run(received, expert_of_row[:, None]).squeeze(1)  # [received, hidden_size]
    returned = all_to_all(outputs.astype(dtype), counts.T, group)

    row_of_choice = np.full(chosen.size, len(order) - 1)  # a dropped choice takes the last spare row
    row_of_choice[choices] = np.argsort(order)[: len(choices)]
    return take(returned, row_of_choice).reshape([*chosen.shape, -1])
