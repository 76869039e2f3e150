"""The parts of a transformer layer."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from knover.config.architecture import Architecture
from knover.models.attention import Attention


class Module(nn.Layer):
    """A layer whose call returns a tensor, which Paddle's own annotations do not say."""

    if TYPE_CHECKING:

        def __call__(self, *inputs: Any, **named: Any) -> Tensor: ...


def zeros() -> paddle.ParamAttr:
    """Weights start at zero, so that loading does not first pay for random numbers. See initialization.py."""
    return paddle.ParamAttr(initializer=nn.initializer.Constant(0.0))


def linear(inputs: int, outputs: int, bias: bool = True) -> Callable[[Tensor], Tensor]:
    return nn.Linear(inputs, outputs, weight_attr=zeros(), bias_attr=None if bias else False)


def activation(shape: Architecture) -> Callable[[Tensor], Tensor]:
    if shape.hidden_act == "gelu_new":
        return partial(F.gelu, approximate=True)
    function: Callable[[Tensor], Tensor] = getattr(F, shape.hidden_act)
    return function


class RMSNorm(Module):
    """Paddle has no CPU kernel for it."""

    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self._epsilon = epsilon
        self.weight = self.create_parameter([width], default_initializer=nn.initializer.Constant(1.0))

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden.astype("float32")
        normalised: Tensor = hidden * paddle.rsqrt((hidden * hidden).mean(-1, keepdim=True) + self._epsilon)
        return normalised * self.weight


class Steps(Module):
    """One of the architecture's commands: n norm, d dropout, a add the residual."""

    def __init__(self, command: str, width: int, epsilon: float, dropout: float, norm_type: str) -> None:
        super().__init__()
        self._command = command
        self._dropout = dropout
        if "n" in command:
            self.norm = RMSNorm(width, epsilon) if norm_type == "rms_norm" else nn.LayerNorm(width, epsilon)

    @classmethod
    def of(cls, command: str, shape: Architecture, dropout: float | None = None) -> "Steps":
        dropout = shape.hidden_dropout_prob if dropout is None else dropout
        return cls(command, shape.hidden_size, shape.epsilon, dropout, shape.norm_type)

    def forward(self, hidden: Tensor, residual: Tensor | None = None) -> Tensor:
        for step in self._command:
            if step == "n":
                hidden = self.norm(hidden)
            elif step == "d" and self.training and self._dropout:
                hidden = F.dropout(hidden, self._dropout)
            elif step == "a" and residual is not None:
                hidden = hidden + residual
        return hidden


class SelfAttention(Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        heads, groups = shape.num_attention_heads, shape.num_key_value_heads
        self._scale = shape.key_size**-0.5
        self.query = linear(shape.hidden_size, heads * shape.key_size, shape.qkv_bias)
        self.key = linear(shape.hidden_size, groups * shape.key_size, shape.qkv_bias)
        self.value = linear(shape.hidden_size, groups * shape.value_size, shape.qkv_bias)
        self.output = linear(heads * shape.value_size, shape.hidden_size, shape.attention_output_bias)

    def forward(self, hidden: Tensor, attention: Attention, depth: int) -> Tensor:
        return self.output(attention(depth, self.query(hidden) * self._scale, self.key(hidden), self.value(hidden)))


class FeedForward(Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self._activation = activation(shape)
        self.gate = linear(shape.hidden_size, shape.inner_hidden_size, shape.mlp_bias) if shape.gated_mlp else None
        self.up = linear(shape.hidden_size, shape.inner_hidden_size, shape.mlp_bias)
        self.down = linear(shape.inner_hidden_size, shape.hidden_size, shape.mlp_bias)

    def forward(self, hidden: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(self._activation(self.up(hidden)))
        return self.down(self._activation(self.gate(hidden)) * self.up(hidden))


class TransformerLayer(Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.before_attention = Steps.of(shape.preprocess_cmd, shape)
        self.attention = SelfAttention(shape)
        self.after_attention = Steps.of(shape.postprocess_cmd, shape)
        self.before_mlp = Steps.of(shape.preprocess_cmd, shape)
        self.mlp = FeedForward(shape)
        self.after_mlp = Steps.of(shape.postprocess_cmd, shape)

    def forward(self, hidden: Tensor, attention: Attention, depth: int) -> Tensor:
        hidden = self.after_attention(self.attention(self.before_attention(hidden), attention, depth), hidden)
        return self.after_mlp(self.mlp(self.before_mlp(hidden)), hidden)
