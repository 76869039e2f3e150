"""Paddle's AdamW, with its state under the weights' own names."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import paddle
from paddle import Tensor

from knover.checkpoint.base import OPTIMIZER_SLOTS, Checkpoint
from knover.common.errors import UserError
from knover.config.training_options import StepOptions
from knover.models.base import DialogueModel

_EPSILON = 1e-8
# Knover tells biases by their names, and these two slipped through. Its runs are reproduced as they were.
_DECAYED_BIASES = ("latent.bias", "transformer.mapping.bias")
_BELOW_THE_LAYERS = ("transformer.embeddings.", "transformer.mapping.", "transformer.before_layers.")


class Optimizer:
    def __init__(self, model: DialogueModel, options: StepOptions) -> None:
        self.parameters: dict[str, Any] = model.trainable()
        for name, parameter in self.parameters.items():
            depth = _depth_from_top(name, len(model.transformer.layers))
            parameter.optimize_attr["learning_rate"] = (
                1.0 if options.layer_scale is False else options.layer_decay**depth
            )
        decayed = {
            weight.name for name, weight in self.parameters.items() if weight.ndim > 1 or name in _DECAYED_BIASES
        }
        self._adamw: Any = paddle.optimizer.AdamW(
            0.0,
            options.beta1,
            options.beta2,
            _EPSILON,
            parameters=list(self.parameters.values()),
            weight_decay=options.weight_decay,
            apply_decay_param_fun=decayed.__contains__,
        )
        # Paddle would make the slots at the first step, too late to restore them, and its
        # public state_dict names them by a counter that differs from process to process.
        self._adamw._create_accumulators(
            paddle.pir.core.default_main_program().global_block(), list(self.parameters.values())
        )

    def clear_gradients(self) -> None:
        self._adamw.clear_grad(set_to_zero=False)

    def gradients(self) -> dict[str, Tensor]:
        return {name: weight.grad for name, weight in self.parameters.items() if weight.grad is not None}

    def step(self, learning_rate: float, gradient_factor: float) -> None:
        if gradient_factor != 1:
            with paddle.no_grad():
                for gradient in self.gradients().values():
                    gradient.scale_(gradient_factor)
        self._adamw.set_lr(learning_rate)
        self._adamw.step()

    def slots(self) -> Iterator[tuple[str, str, Tensor]]:
        """Each slot's kind, its weight's name and its value."""
        for slot in OPTIMIZER_SLOTS:
            for name, parameter in self.parameters.items():
                yield slot, name, self._adamw._accumulators[slot][parameter.name]

    def restore(self, checkpoint: Checkpoint) -> None:
        for slot, name, value in self.slots():
            stored = checkpoint.training_tensor(slot, name)
            if stored is None or list(stored.shape) != list(value.shape):
                raise UserError(
                    f"{checkpoint.path} has no usable {slot} for {checkpoint.stored_name(name)}. "
                    "To start from its weights alone, set init_params."
                )
            value.set_value(stored)
        for name, parameter in self.parameters.items():
            if (unaveraged := checkpoint.training_tensor("weight", name)) is not None:
                parameter.set_value(unaveraged)


def norms(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    if not tensors:
        return {}
    with paddle.no_grad():
        squares = paddle.stack([flat @ flat for flat in (tensor.flatten() for tensor in tensors.values())])
    return dict(zip(tensors, squares.sqrt().numpy().tolist(), strict=True))


def _depth_from_top(name: str, num_layers: int) -> int:
    """0 for the heads, 1 for the last layer, and one more than the first layer for the embeddings."""
    if layer := re.match(r"transformer\.layers\.(\d+)\.", name):
        return num_layers - int(layer[1])
    return num_layers + 1 if name.startswith(_BELOW_THE_LAYERS) else 0
