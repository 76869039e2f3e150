"""Seeding dropout, so that a mask depends on the batch and the layer, and not on which rank runs them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
from paddle import Tensor

from knover.common.seeds import derive_seed
from knover.models.base import DialogueModel
from knover.models.transformer import LayerCalls, Transformer


class DropoutSeeds:
    """Each layer gets a seed of its own, since a pipeline's stage cannot know what the layers before it have drawn."""

    def __init__(self, model: DialogueModel, seed: int) -> None:
        self._run_seed = seed
        self._batch_seed: int | None = None
        self._passes = 0
        for transformer in model.transformers():
            transformer.run_layers = partial(self._run_seeded, transformer, transformer.run_layers)

    def begin_batch(self, step: int, place_in_step: int) -> None:
        self._batch_seed, self._passes = derive_seed(self._run_seed, "dropout", step, place_in_step), 0
        paddle.seed(self._batch_seed % 2**31)

    def _run_seeded(
        self,
        transformer: Transformer,
        run_layers: Callable[[LayerCalls, Tensor], Tensor],
        layers: LayerCalls,
        hidden: Tensor,
    ) -> Tensor:
        if self._batch_seed is None or not transformer.training:
            return run_layers(layers, hidden)
        self._passes += 1  # Plato runs the layers several times for a batch
        # The seed is part of the call, so a layer that is recomputed draws the same masks again.
        seed = derive_seed(self._batch_seed, self._passes)
        return run_layers(
            [partial(_seeded, layer.func, seed, *layer.args, **layer.keywords) for layer in layers], hidden
        )


def _seeded(layer: Callable[..., Tensor], pass_seed: int, *inputs: Any, **named: Any) -> Tensor:
    paddle.seed(derive_seed(pass_seed, named["depth"]) % 2**31)
    return layer(*inputs, **named)
