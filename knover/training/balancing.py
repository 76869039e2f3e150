"""Keeping a mixture's experts evenly loaded: the balance loss, the bias, and the figures that show it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import paddle

from knover.data.batch import Ints
from knover.models.base import DialogueModel, Term
from knover.models.experts import Experts, Routed
from knover.runtime.tensors import tensor


class Balancer:
    """For a model without experts, it does nothing."""

    def __init__(self, model: DialogueModel, depths: range | None = None) -> None:
        """`depths` are the layers that this rank runs, if it is a stage of a pipeline."""
        self._config = config = model.config
        blocks = model.transformer.layers
        all_depths = range(config.num_hidden_layers)
        routed = [depth for depth in all_depths if isinstance(blocks[depth // config.n_layer_per_block].mlp, Experts)]
        self._own_share = sum(depth in (depths or all_depths) for depth in routed) / max(len(routed), 1)
        """Of the layers with experts. The stages' terms, each weighted by it, add up to the mean over all layers."""
        layers = enumerate(model.transformer.layers)
        self._mixtures = {index: layer.mlp for index, layer in layers if isinstance(layer.mlp, Experts)}
        self._calls: dict[int, list[Routed]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the routers' choices. Enter it for the forward pass only: recomputation would record them twice."""
        self._calls = {index: [] for index in self._mixtures}
        for index, mixture in self._mixtures.items():
            mixture.calls = self._calls[index]
        try:
            yield
        finally:
            for mixture in self._mixtures.values():
                mixture.calls = None

    def take(self, examples: int) -> tuple[dict[str, Term], dict[int, Ints]]:
        """The recorded pass's balance loss, weighted by its number of examples, and each layer's load, [experts]."""
        by_layer, self._calls = self._calls, {}
        calls = [call for own in by_layer.values() for call in own]
        if not calls:
            return {}, {}
        weight = examples * self._own_share
        balance_loss = paddle.add_n([call.balance_loss for call in calls]) / len(calls)
        terms = {"aux_loss": Term(balance_loss * weight, "examples", self._config.expert_aux_loss_coef)}
        if self._config.expert_capacity_factor:
            share = sum(call.dropped for call in calls) / sum(int(call.load.sum()) for call in calls)
            terms["dropped_share"] = Term(paddle.to_tensor(share * weight), "examples")
        return terms, {index: np.sum([call.load for call in own], axis=0) for index, own in by_layer.items() if own}

    def update_biases(self, loads: dict[int, Ints]) -> None:
        """Raise the routing bias of each expert whose load in this step was below the mean, and lower the others."""
        for index, load in loads.items():
            bias = self._mixtures[index].router_bias
            if bias is not None and not bias.stop_gradient:
                update = self._config.expert_bias_update_rate * np.sign(load.mean() - load)
                bias.set_value(bias.detach() + tensor(update.astype(np.float32)))


def imbalance(loads: dict[int, Ints]) -> dict[str, float]:
    """The busiest expert's load over the mean load, in the layer where that is highest."""
    if not loads:
        return {}
    return {"expert_imbalance": max(float(load.max() / load.mean()) for load in loads.values())}
