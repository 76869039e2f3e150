"""A mixture of experts in place of the feed-forward block."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from knover.config.model_config import ModelConfig
from knover.data.batch import Ints
from knover.models.layers import FeedForward, Module, zeros
from knover.models.outlines import SUM_EPSILON, normalizes_weights
from knover.models.routing import choose_experts, within_capacity
from knover.runtime.backward_order import together
from knover.runtime.tensors import take, tensor, to_floats

DROPPED = -1
"""In the place of an expert's number: the choice is not served, and gives zeros."""


class Routed(NamedTuple):
    """The routing statistics of one forward pass through one layer."""

    load: Ints
    """[experts]: how many tokens chose each."""
    dropped: int
    balance_loss: Tensor


class Routing(NamedTuple):
    chosen: Ints
    """[tokens, experts per token]: the experts' numbers, or DROPPED."""
    weights: Tensor
    """[tokens, experts per token]"""
    statistics: Routed | None
    """Only in training."""


class RoutedExperts(nn.LayerList):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__([FeedForward(config, config.expert_hidden_size) for _ in range(config.num_experts)])
        self.run: Callable[[Tensor, Ints], Tensor] = self._run
        """Wrapped from outside where the experts' weights are sharded."""
        self.dispatch: Callable[[Tensor, Ints], Tensor] | None = None
        """Set from outside where other ranks hold some of the experts. It is called instead of `run`."""

    def forward(self, hidden: Tensor, chosen: Ints, weights: Tensor) -> Tensor:
        """[tokens, hidden_size]: the weighted sum of the outputs of each token's experts."""
        outputs = (self.dispatch or self.run)(hidden, chosen)
        return (outputs * weights.unsqueeze(-1).astype(outputs.dtype)).sum(axis=1)

    def _run(self, hidden: Tensor, chosen: Ints) -> Tensor:
        """[tokens, experts per token, hidden_size]. Each expert runs once, on its own tokens."""
        choices = np.flatnonzero(chosen.ravel() != DROPPED)
        if not len(choices):  # zeros that still lead the backward pass to `hidden`
            return (hidden * 0.0).unsqueeze(1).tile([1, chosen.shape[1], 1])
        choices = choices[np.argsort(chosen.ravel()[choices], kind="stable")]
        experts, counts = np.unique(chosen.ravel()[choices], return_counts=True)
        inputs = paddle.split(take(hidden, choices // chosen.shape[1]), counts.tolist())
        outputs = [self[expert](rows) for expert, rows in zip(experts.tolist(), inputs, strict=True)]
        outputs.append(paddle.zeros([1, hidden.shape[1]], outputs[0].dtype))
        indices = np.full(chosen.size, len(choices))
        indices[choices] = np.arange(len(choices))
        return take(paddle.concat(outputs), indices).reshape([*chosen.shape, -1])


class Experts(Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self._config = config
        self.router = self.create_parameter([config.hidden_size, config.num_experts], zeros())
        # No gradient reaches it: see training/balancing.py.
        self.router_bias = self.create_parameter([config.num_experts], is_bias=True) if config.expert_bias else None
        self.experts = RoutedExperts(config)
        shared_width = config.num_shared_experts * config.shared_expert_hidden_size
        self.shared = FeedForward(config, shared_width) if shared_width else None
        has_gate = shared_width and config.shared_expert_gate
        self.shared_gate = self.create_parameter([config.hidden_size, 1], zeros()) if has_gate else None
        self.calls: list[Routed] | None = None
        """Training sets this to a list, to which each forward pass appends its statistics."""
        self.route: Callable[[Tensor], Routing] = self._route
        """Wrapped from outside where ranks divide the tokens."""

    def forward(self, hidden: Tensor) -> Tensor:
        """[tokens, hidden_size] to the same."""
        config = self._config
        with paddle.amp.auto_cast(enable=False):  # half precision would give experts equal scores
            logits = hidden.astype("float32") @ self.router
        scores = F.softmax(logits) if config.router_activation == "softmax" else F.sigmoid(logits)
        chosen, weights, statistics = self.route(scores)
        mixed: Tensor = self.experts(hidden, chosen, weights)
        if self.shared is not None:
            shared = self.shared(hidden)
            mixed = mixed + (shared if self.shared_gate is None else shared * F.sigmoid(hidden @ self.shared_gate))
        if statistics is not None and config.expert_aux_loss_coef:
            # Or the backward pass would reach every layer's balancing loss first, and recompute all the layers at once.
            mixed, balance_loss = together(mixed, statistics.balance_loss)
            statistics = statistics._replace(balance_loss=balance_loss)
        if statistics is not None and self.calls is not None:
            self.calls.append(statistics)
        return mixed

    def _route(self, scores: Tensor) -> Routing:
        """`scores` is [tokens, experts]."""
        config = self._config
        ranked = scores if self.router_bias is None else scores + self.router_bias
        # The one read from the device in a layer: the host has to know how many tokens each expert takes.
        chosen: Ints = choose_experts(ranked.detach(), config).numpy()  # [tokens, experts per token]
        weights = self._weights(scores, chosen)
        if not self.training:
            return Routing(chosen, weights, None)
        load = np.bincount(chosen.ravel(), minlength=config.num_experts)
        if config.expert_capacity_factor:
            is_kept = within_capacity(chosen, to_floats(weights), config).reshape(chosen.shape)
            chosen = np.where(is_kept, chosen, DROPPED)
        # The loss is computed even if `calls` is not set: a recomputation must repeat every operation.
        return Routing(chosen, weights, Routed(load, int((chosen == DROPPED).sum()), _balance_loss(scores, load)))

    def _weights(self, scores: Tensor, chosen: Ints) -> Tensor:
        config = self._config
        indices = np.arange(len(chosen))[:, None] * config.num_experts + chosen
        weights = take(scores.flatten(), indices.ravel()).reshape(chosen.shape)
        if normalizes_weights(config):
            weights = _normalized(weights)
        return weights * config.expert_weight_scale


def _normalized(weights: Tensor) -> Tensor:
    return weights / (weights.sum(axis=1, keepdim=True) + SUM_EPSILON)


def _balance_loss(scores: Tensor, load: Ints) -> Tensor:
    """The Switch Transformer's auxiliary loss. It is 1 where the load is even."""
    return (_normalized(scores).mean(axis=0) * tensor((len(load) * load / load.sum()).astype(np.float32))).sum()
