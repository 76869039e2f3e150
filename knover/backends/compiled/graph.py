"""The layers and the attention of a graph that uses the compiled operators.

A Linear node can also do the norm before it, and the activation and the residual after it. Each of those steps is
fused by writing the node again with more operands. The writer then drops the nodes that nothing reads.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from knover.backends.compiled.library import InstructionSet
from knover.backends.compiled.packing import in_panels, pack
from knover.backends.onnx_attention import Attention
from knover.backends.onnx_layers import Layers, Product, Weights
from knover.backends.onnx_writer import GraphWriter
from knover.config.model_config import ModelConfig
from knover.models import rotary
from knover.runtime.tensors import Floats

# The enums of linear.c.
_NORMS = {"layer_norm": 1, "rms_norm": 2}
_ACTIVATIONS = {"relu": 1, "gelu": 2, "gelu_new": 3, "silu": 4, "swish": 4}


class _Norm(NamedTuple):
    rows: str
    weight: str = ""
    bias: str = ""
    kind: int = 0
    epsilon: float = 0.0


class _Linear(NamedTuple):
    source: _Norm
    panels: str
    bias: str
    attributes: dict[str, Any]
    activation: int = 0
    residual: str = ""


class CompiledLayers(Layers):
    def __init__(
        self, writer: GraphWriter, config: ModelConfig, weights: Weights, bits: int, instructions: InstructionSet
    ) -> None:
        super().__init__(writer, config, weights, bits)
        self._instructions = instructions
        # By the names of their results.
        self._norms: dict[str, _Norm] = {}
        self._linears: dict[str, _Linear] = {}
        self._gated_products: dict[str, Callable[[str], str]] = {}

    def norm(self, hidden: str, module: str, epsilon: float) -> str:
        result = super().norm(hidden, module, epsilon)
        kind = self._config.norm_type
        bias = "" if kind == "rms_norm" else f"{module}.bias"
        self._norms[result] = _Norm(hidden, f"{module}.weight", bias, _NORMS[kind], float(epsilon))
        return result

    def activation(self, hidden: str, name: str) -> str:
        linear = self._linears.get(hidden)
        if not linear or linear.activation or linear.residual or name not in _ACTIVATIONS:
            return super().activation(hidden, name)
        return self._write(linear._replace(activation=_ACTIVATIONS[name]))

    def _add_residual(self, hidden: str, residual: str) -> str:
        linear = self._linears.get(hidden)
        if not linear or linear.residual:
            return super()._add_residual(hidden, residual)
        return self._write(linear._replace(residual=residual))

    def _gated(self, hidden: str, gate: str, up: str) -> str:
        activation = self._config.hidden_act
        if activation not in _ACTIVATIONS:
            return super()._gated(hidden, gate, up)
        if gate not in self._gated_products:
            self._gated_products[gate] = self._product(gate, *self._joined((gate, up)), is_gated=True).multiply
        return self.activation(self._gated_products[gate](hidden), activation)

    def _product(self, name: str, matrix: Floats, bias_values: Floats | None, is_gated: bool = False) -> Product:
        packed = pack(matrix, self._bits_of(name), self._instructions, is_gated)
        panels, bias = self._writer.weight(f"{name}.panels", packed.panels), ""
        if bias_values is not None:
            bias = self._writer.weight(f"{name}.bias", in_panels(bias_values, self._instructions.lanes, is_gated))
        attributes: dict[str, Any] = packed.attributes

        def multiply(hidden: str) -> str:
            return self._write(_Linear(self._norms.get(hidden, _Norm(hidden)), panels, bias, attributes))

        return Product(multiply, lambda ids: self._op("knover.Lookup", ids, panels, **attributes))

    def _write(self, linear: _Linear) -> str:
        source = linear.source
        operands = source.rows, linear.panels, linear.bias, source.weight, source.bias, linear.residual
        fused: dict[str, Any] = {"norm": source.kind, "epsilon": source.epsilon, "activation": linear.activation}
        result = self._op("knover.Linear", *operands, **linear.attributes | fused)
        self._linears[result] = linear
        return result


class CompiledAttention(Attention):
    def _attend(self, hidden: str, module: str, depth: int, wanted: str) -> str:
        config = self._config
        projected = self._project(hidden, module)
        if config.qk_norm:
            projected = self._op("Concat", *self._split(projected, module), axis=-1)
        cosines, sines = "", ""
        if config.is_rotary(depth):
            cosines, sines = self._rotation(rotary.has_local_rope(config, depth))
        keys = self._declare_cache(f"keys.{depth}", config.key_size)
        values = self._declare_cache(f"values.{depth}", config.value_size)
        visible = self._visible(config.window(depth), wanted)
        result = f"attended.{depth}"
        self._writer.node(
            "knover.Attention",
            [projected, keys, values, "lines", "columns", visible, wanted, cosines, sines],
            [result, f"new_{keys}", f"new_{values}"],
            heads=config.num_attention_heads,
            is_interleaved=int(config.rope_interleaved),
            softcap=float(config.attention_softcap),
        )
        return result
