"""Holding a finished model's frozen matrices in fewer bits. Like LoRA, this is applied from outside."""

import logging
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from knover.config.weight_options import WeightFormat
from knover.models import narrow_products
from knover.models.base import DialogueModel
from knover.models.heads import VocabularyHead
from knover.models.layers import Linear, Module, zeros
from knover.models.lora import LoraLinear
from knover.models.narrow_products import QuantizedMatrix
from knover.runtime.dist_tensors import local_value, shard_array
from knover.runtime.quantization import is_quantizable
from knover.runtime.tensors import Floats

logger = logging.getLogger(__name__)


class NarrowLinear(Module):
    """A linear layer whose weight may be narrower than its input. The wrapped layer's weights keep their names."""

    def __init__(self, wrapped: Linear) -> None:
        super().__init__()
        self.weight, self.bias = wrapped.weight, wrapped.bias

    def forward(self, hidden: Tensor) -> Tensor:
        return narrow_products.linear(hidden, self.weight, self.bias)


def narrow_weights(model: DialogueModel, weight_format: WeightFormat) -> None:
    """Declare the large frozen matrices in `weight_format`. Call it before they are loaded or split over ranks.

    Those are the layers' matrices, the token table and the output layer; the last two are never quantised.
    Norms, biases, routers and small heads stay float32.
    """
    if weight_format.is_float32 or not any(weight.stop_gradient for weight in model.parameters()):
        return
    layers: list[tuple[str, Any]] = list(model.named_sublayers())
    owners = dict(layers)
    for name, layer in layers:
        weight = getattr(layer, "weight", None)
        if weight is None or not weight.stop_gradient:
            continue
        if is_quantizable(f"{name}.weight", weight.shape) and isinstance(layer, Linear | LoraLinear):
            if isinstance(layer, Linear):
                owner, _, attribute = name.rpartition(".")
                layer = NarrowLinear(layer)
                setattr(owners[owner], attribute, layer)
            _declare_weight(layer, weight_format.dtype, weight_format.quantization)
        elif isinstance(layer, VocabularyHead):
            _declare_weight(layer, weight_format.dtype)
        elif layer is model.transformer.embeddings.token:
            _declare_weight(layer, weight_format.dtype)
            layer.forward = partial(_look_up, layer)  # type: ignore[method-assign]
    logger.info(f"Frozen weights: {weight_format}.")


def named_weights(model: nn.Layer) -> dict[str, Any]:
    """The parameters, and the quantised matrices under the names of the parameters that they replaced."""
    weights: dict[str, Any] = dict(model.named_parameters())
    for name, layer in model.named_sublayers():
        if isinstance(layer, QuantizedMatrix):
            weights[name] = layer
    return weights


def fill_weight(weight: Any, values: Floats) -> None:
    """Give one of `named_weights` its memory and its values, rounded to the format that it was declared in."""
    if isinstance(weight, QuantizedMatrix):
        weight.set_value(values)
    else:
        fill_own_part(weight, shard_array(weight, values))


def fill_own_part(weight: Any, values: Floats) -> None:
    """Like `fill_weight`, for a parameter, from only the part that this rank holds."""
    weight.initialize()
    local = local_value(weight)
    if weight.dtype == paddle.float32:
        local.set_value(values)
    elif weight.dtype == paddle.bfloat16:
        local.set_value(values.astype(ml_dtypes.bfloat16).view(np.uint16))  # how Paddle takes bfloat16 from NumPy
    else:
        local.set_value(values.astype(np.float16))


def _declare_weight(layer: Any, dtype: str, quantization: str | None = None) -> None:
    shape = list(layer.weight.shape)
    if quantization:
        del layer.weight
        layer.weight = QuantizedMatrix(shape, quantization)
    else:
        with paddle.LazyGuard():
            layer.weight = layer.create_parameter(shape, zeros(), dtype)
        layer.weight.stop_gradient = True


def _look_up(table: Any, token_ids: Tensor) -> Tensor:
    """[tokens, emb_size]. The residual stream starts here, and stays float32 whatever the products run in."""
    with paddle.amp.auto_cast(enable=False):  # autocast would widen the whole table at every call
        return F.embedding(token_ids, table.weight).astype(paddle.float32)
