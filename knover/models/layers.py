"""The parts of a transformer layer."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from knover.config.model_config import ModelConfig
from knover.data.batch import Ints
from knover.models.attention import Attention
from knover.runtime import kernels
from knover.runtime.tensors import take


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
    if config.hidden_act == "gelu_new":
        return partial(F.gelu, approximate=True)
    function: Callable[[Tensor], Tensor] = getattr(F, config.hidden_act)
    return function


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
    """One of the architecture's commands: n norm, d dropout, a add the residual."""

    def __init__(self, command: str, width: int, epsilon: float, dropout: float, norm_type: str) -> None:
        super().__init__()
        self._command = command
        self._dropout = dropout
        if "n" in command:
            self.norm = Norm(width, epsilon, norm_type)

    @classmethod
    def of(cls, command: str, config: ModelConfig, dropout: float | None = None) -> "Steps":
        dropout = config.hidden_dropout_prob if dropout is None else dropout
        return cls(command, config.hidden_size, config.epsilon, dropout, config.norm_type)

    def forward(self, hidden: Tensor, residual: Tensor | None = None) -> Tensor:
        for step in self._command:
            if step == "n":
                hidden = self.norm(hidden)
            elif step == "d" and self.training:
                hidden = kernels.dropout(hidden, self._dropout)
            elif step == "a" and residual is not None:
                hidden = hidden + residual
        return hidden


class SelfAttention(Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        heads, groups = config.num_attention_heads, config.num_key_value_heads
        self._scale = config.key_size**-0.5
        self.query = Linear(config.hidden_size, heads * config.key_size, config.qkv_bias)
        self.key = Linear(config.hidden_size, groups * config.key_size, config.qkv_bias)
        self.value = Linear(config.hidden_size, groups * config.value_size, config.qkv_bias)
        self.output = Linear(heads * config.value_size, config.hidden_size, config.attention_output_bias)

    def forward(self, hidden: Tensor, attention: Attention, depth: int, wanted: Ints | None) -> Tensor:
        query = self.query(hidden if wanted is None else take(hidden, wanted)) * self._scale
        return self.output(attention(depth, query, self.key(hidden), self.value(hidden)))


class FeedForward(Module):
    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self._activation = activation(config)
        self.gate = Linear(config.hidden_size, width, config.mlp_bias) if config.gated_mlp else None
        self.up = Linear(config.hidden_size, width, config.mlp_bias)
        self.down = Linear(width, config.hidden_size, config.mlp_bias)

    def forward(self, hidden: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(self._activation(self.up(hidden)))
        return self.down(self._activation(self.gate(hidden)) * self.up(hidden))


class TransformerLayer(Module):
    def __init__(self, config: ModelConfig, mlp: Module) -> None:
        super().__init__()
        self.before_attention = Steps.of(config.preprocess_cmd, config)
        self.attention = SelfAttention(config)
        self.after_attention = Steps.of(config.postprocess_cmd, config)
        self.before_mlp = Steps.of(config.preprocess_cmd, config)
        self.mlp = mlp
        self.after_mlp = Steps.of(config.postprocess_cmd, config)

    def forward(self, hidden: Tensor, attention: Attention, depth: int, wanted: Ints | None = None) -> Tensor:
        """With `wanted`, the other rows supply keys and values, and go no further."""
        attended = self.attention(self.before_attention(hidden), attention, depth, wanted)
        hidden = self.after_attention(attended, hidden if wanted is None else take(hidden, wanted))
        return self.after_mlp(self.mlp(self.before_mlp(hidden)), hidden)
