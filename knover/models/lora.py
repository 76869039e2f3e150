"""Low-rank adapters, added to a finished model from outside."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor

from knover.config.job_options import LoraOptions
from knover.config.lora_targets import lora_targets
from knover.models import narrow_products
from knover.models.base import DialogueModel
from knover.models.layers import Linear, Module, zeros
from knover.runtime import kernels


class LoraLinear(Module):
    """A frozen linear layer plus a trained product of low rank. The wrapped layer's weights keep their names."""

    def __init__(self, wrapped: Linear, options: LoraOptions) -> None:
        super().__init__()
        inputs, outputs = wrapped.weight.shape
        self.weight, self.bias = wrapped.weight, wrapped.bias
        self.lora_a = self.create_parameter([inputs, options.lora_rank], zeros())
        self.lora_b = self.create_parameter([options.lora_rank, outputs], zeros())
        self._scale = options.lora_alpha / options.lora_rank
        self.dropout = options.lora_dropout
        self.drop: Callable[[Tensor, float], Tensor] = kernels.dropout
        """Replaced from outside where ranks divide the tokens."""
        self.uses_adapter = True

    def forward(self, hidden: Tensor) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]"""
        if not self.uses_adapter:
            return narrow_products.linear(hidden, self.weight, self.bias)
        dropped = self.drop(hidden, self.dropout) if self.training and self.dropout else None
        adapter = kernels.Adapter(self.lora_a, self.lora_b, self._scale, dropped)
        if isinstance(self.weight, Tensor) and self.weight.dtype == paddle.float32:
            return kernels.adapted_linear(hidden, self.weight, self.bias, adapter)
        update = adapter.update(hidden)
        return narrow_products.linear(hidden, self.weight, self.bias) + update


def add_adapters(model: DialogueModel, options: LoraOptions) -> None:
    """Wrap the matrices that lora_target_modules names, in every layer."""
    layers = [layer for transformer in model.transformers() for layer in transformer.layers]
    for layer in layers:
        for path in lora_targets(options.lora_target_modules, model.config):
            block, name = path.split(".")
            for owner in getattr(layer, block).sublayers(include_self=True):  # a mixture has one for each expert
                linear = getattr(owner, name, None)
                if isinstance(linear, Linear):
                    setattr(owner, name, LoraLinear(linear, options))


@contextmanager
def adapters_off(model: DialogueModel) -> Iterator[None]:
    """Inside, the model computes what its frozen base does, without dropout. Use it under `paddle.no_grad`."""
    layers: list[Any] = [layer for layer in model.sublayers() if hasattr(layer, "uses_adapter")]
    was_training = model.training
    model.eval()
    for layer in layers:
        layer.uses_adapter = False
    try:
        yield
    finally:
        for layer in layers:
            layer.uses_adapter = True
        if was_training:
            model.train()
