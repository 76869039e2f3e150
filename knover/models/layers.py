"""The parts of a transformer layer."""

from collections.abc import Callable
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


def linear(inputs: int, outputs: int) -> Callable[[Tensor], Tensor]:
    return nn.Linear(inputs, outputs, weight_attr=zeros())


def activation(shape: Architecture) -> Callable[[Tensor], Tensor]:
    function: Callable[[Tensor], Tensor] = getattr(F, shape.hidden_act)
    return function


class Steps(Module):
    """One of the architecture's commands: n norm, d dropout, a add the residual."""

    def __init__(self, command: str, width: int, epsilon: float, dropout: float) -> None:
        super().__init__()
        self._command = command
        self._dropout = dropout
        if "n" in command:
            self.norm = nn.LayerNorm(width, epsilon)

    @classmethod
    def of(cls, command: str, shape: Architecture) -> "Steps":
        return cls(command, shape.hidden_size, shape.epsilon, shape.hidden_dropout_prob)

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
        heads = shape.num_attention_heads
        self._scale = shape.key_size**-0.5
        self.query = linear(shape.hidden_size, heads * shape.key_size)
        self.key = linear(shape.hidden_size, heads * shape.key_size)
        self.value = linear(shape.hidden_size, heads * shape.value_size)
        self.output = linear(heads * shape.value_size, shape.hidden_size)

    def forward(self, hidden: Tensor, attention: Attention, depth: int) -> Tensor:
        return self.output(attention(depth, self.query(hidden) * self._scale, self.key(hidden), self.value(hidden)))


class FeedForward(Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self._activation = activation(shape)
        self.up = linear(shape.hidden_size, shape.inner_hidden_size)
        self.down = linear(shape.inner_hidden_size, shape.hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down(self._activation(self.up(hidden)))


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
