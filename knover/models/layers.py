"""Linear layers, norms and the feed-forward block."""

import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import paddle
from paddle import Tensor, nn

from knover.config.model_config import ModelConfig
from knover.runtime import kernels


class Module(nn.Layer):
    """A layer whose call returns a tensor, which Paddle's own annotations do not say."""

    if TYPE_CHECKING:

        def __call__(self, *inputs: Any, **named: Any) -> Tensor: ...


def zeros() -> paddle.ParamAttr:
    """Weights start at zero, so that loading does not first pay for random numbers. See initialization.py."""
    return paddle.ParamAttr(initializer=nn.initializer.Constant(0.0))


class Linear(Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = self.create_parameter([inputs, outputs], zeros())
        self.bias = self.create_parameter([outputs], is_bias=True) if bias else None

    def forward(self, hidden: Tensor) -> Tensor:
        return kernels.linear(hidden, self.weight, self.bias)


def activation(config: ModelConfig) -> Callable[[Tensor], Tensor]:
    return partial(kernels.activate, config.hidden_act)


class Norm(Module):
    def __init__(self, width: int, epsilon: float, norm_type: str) -> None:
        super().__init__()
        self._epsilon = epsilon
        self.weight = self.create_parameter([width], default_initializer=nn.initializer.Constant(1.0))
        self.bias = self.create_parameter([width], is_bias=True) if norm_type == "layer_norm" else None

    def forward(self, hidden: Tensor) -> Tensor:
        if self.bias is None:
            return kernels.rms_norm(hidden, self.weight, self._epsilon)
        return kernels.layer_norm(hidden, self.weight, self.bias, self._epsilon)


class Steps(Module):
    """Runs a string such as preprocess_cmd, letter by letter: n is a norm, d is dropout, and a adds the residual."""

    def __init__(self, command: str, width: int, epsilon: float, dropout: float, norm_type: str) -> None:
        super().__init__()
        self._steps = re.findall("da|.", command)  # one kernel does both of that pair
        self._dropout = dropout
        self.drop: Callable[..., Tensor] = kernels.dropout
        """Replaced from outside where ranks divide the tokens."""
        if "n" in command:
            self.norm = Norm(width, epsilon, norm_type)

    @classmethod
    def of(cls, command: str, config: ModelConfig, dropout: float | None = None) -> "Steps":
        dropout = config.hidden_dropout_prob if dropout is None else dropout
        return cls(command, config.hidden_size, config.epsilon, dropout, config.norm_type)

    def forward(self, hidden: Tensor, residual: Tensor | None = None) -> Tensor:
        dropout = self._dropout if self.training else 0.0
        for step in self._steps:
            if step == "n":
                hidden = self.norm(hidden)
            elif step == "d":
                hidden = self.drop(hidden, dropout)
            elif step == "da":
                hidden = self.drop(hidden, dropout, residual)
            elif step == "a" and residual is not None:
                hidden = hidden + residual
        return hidden


class FeedForward(Module):
    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self._activation = config.hidden_act
        self.gate = Linear(config.hidden_size, width, config.mlp_bias) if config.gated_mlp else None
        self.up = Linear(config.hidden_size, width, config.mlp_bias)
        self.down = Linear(width, config.hidden_size, config.mlp_bias)

    def forward(self, hidden: Tensor) -> Tensor:
        """[tokens, hidden_size] -> [tokens, width] -> [tokens, hidden_size]"""
        if self.gate is None:
            return self.down(kernels.activate(self._activation, self.up(hidden)))
        return self.down(kernels.activate(self._activation, self.gate(hidden), self.up(hidden)))
