"""The ONNX twins of models/layers.py and models/experts.py. A layer is known by the name of its module."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from knover.backends.onnx_writer import GraphWriter
from knover.backends.quantization import Quantized, in_nibbles, quantize
from knover.config.model_config import ModelConfig
from knover.models.outlines import SUM_EPSILON, normalizes_weights
from knover.runtime.tensors import Floats

_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "gelu": ("Gelu", {}),
    "gelu_new": ("Gelu", {"approximate": "tanh"}),
    "relu": ("Relu", {}),
    "tanh": ("Tanh", {}),
    "sigmoid": ("Sigmoid", {}),
    "elu": ("Elu", {}),
    "leaky_relu": ("LeakyRelu", {}),
}
_IN_8_BITS = 4
"""The accuracy_level at which MatMulNBits rounds the activations to 8 bits."""


class Weights:
    """A model's weights, read one at a time. It notes which have been read."""

    def __init__(self, names: Collection[str], read: Callable[[str], Floats]) -> None:
        self._names = set(names)
        self._read = read
        self.unread = set(names)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def read(self, name: str) -> Floats:
        self.unread.discard(name)
        return self._read(name)


class Product(NamedTuple):
    """The uses of a matrix that has been written. Each adds nodes, and returns the name of their result."""

    multiply: Callable[[str], str]
    columns: Callable[[str], str] | None = None
    """[tokens] ids -> [tokens, inputs]. None where a lookup would keep a second copy of the matrix in memory."""


class Layers:
    """Each method adds nodes to the graph, and returns the name of their result."""

    def __init__(self, writer: GraphWriter, config: ModelConfig, weights: Weights, bits: int) -> None:
        self._writer, self._op = writer, writer.op
        self._config = config
        self._weights = weights
        self._bits = bits
        # Layers that share their weights write them once.
        self._products: dict[str, Product] = {}
        self._written: set[str] = set()

    def linear(self, hidden: str, *modules: str, first_scale: float = 1.0) -> str:
        """Several layers on one input are one product, with their outputs side by side.

        `first_scale` multiplies the first layer's output. It is folded into the weights.
        """
        name = modules[0]
        if name not in self._products:
            self._products[name] = self._product(name, *self._joined(modules, first_scale))
        return self._products[name].multiply(hidden)

    def tied(self, module: str, table: str) -> Product:
        """An output layer whose matrix is an embedding table."""
        if module not in self._products:
            bias = self._weights.read(f"{module}.bias") if f"{module}.bias" in self._weights else None
            self._products[module] = self._product(module, self._weights.read(table).T, bias)
        return self._products[module]

    def norm(self, hidden: str, module: str, epsilon: float) -> str:
        weight = self._weight(f"{module}.weight")
        if self._config.norm_type == "rms_norm":
            return self._op("RMSNormalization", hidden, weight, epsilon=epsilon)
        return self._op("LayerNormalization", hidden, weight, self._weight(f"{module}.bias"), epsilon=epsilon)

    def steps(self, hidden: str, command: str, module: str, residual: str = "", epsilon: float = 0.0) -> str:
        for step in command:
            if step == "n":
                hidden = self.norm(hidden, f"{module}.norm", epsilon or self._config.epsilon)
            elif step == "a" and residual:
                hidden = self._add_residual(hidden, residual)
        return hidden

    def activation(self, hidden: str, name: str) -> str:
        if name in ("silu", "swish"):
            return self._op("Mul", hidden, self._op("Sigmoid", hidden))
        kind, attributes = _ACTIVATIONS[name]
        return self._op(kind, hidden, **attributes)

    def softcap(self, values: str, cap: float) -> str:
        if not cap:
            return values
        return self._op("Mul", self._op("Tanh", self._op("Div", values, float(cap))), float(cap))

    def feed_forward(self, hidden: str, module: str) -> str:
        if self._config.gated_mlp:
            inner = self._gated(hidden, f"{module}.gate", f"{module}.up")
        else:
            inner = self.activation(self.linear(hidden, f"{module}.up"), self._config.hidden_act)
        return self.linear(inner, f"{module}.down")

    def experts(self, hidden: str, module: str) -> str:
        """[1, tokens, hidden_size] to the same. Each expert runs once, on its own tokens, which may be none."""
        op, config = self._op, self._config
        per_token = config.num_experts_per_token
        hidden = op("Squeeze", hidden, [0])
        chosen, weights = self._route(hidden, module)  # [tokens, per_token]

        choices = op("Reshape", chosen, [-1])
        _, by_expert = self._writer.top_k(choices, op("Shape", choices), largest=False)
        is_expert = op("Equal", op("Unsqueeze", choices, [1]), np.arange(config.num_experts))
        counts = op("ReduceSum", op("Cast", is_expert, to=TensorProto.INT64), [0], keepdims=0)
        inputs = op("Gather", hidden, op("Div", by_expert, per_token))  # [tokens * per_token, hidden_size]
        outputs = [
            self.feed_forward(own_inputs, f"{module}.experts.{expert}")
            for expert, own_inputs in enumerate(self._writer.split(inputs, config.num_experts, counts, axis=0))
        ]
        in_token_order = op("ScatterND", inputs, op("Unsqueeze", by_expert, [1]), op("Concat", *outputs, axis=0))
        by_token = op("Reshape", in_token_order, [-1, per_token, config.hidden_size])
        mixed = op("ReduceSum", op("Mul", by_token, op("Unsqueeze", weights, [2])), [1], keepdims=0)

        if config.num_shared_experts:
            shared = self.feed_forward(hidden, f"{module}.shared")
            if config.shared_expert_gate:
                shared = op("Mul", shared, op("Sigmoid", op("MatMul", hidden, self._weight(f"{module}.shared_gate"))))
            mixed = op("Add", mixed, shared)
        return op("Unsqueeze", mixed, [0])

    def _add_residual(self, hidden: str, residual: str) -> str:
        return self._op("Add", hidden, residual)

    def _gated(self, hidden: str, gate: str, up: str) -> str:
        gates, values = self._writer.split(self.linear(hidden, gate, up), parts=2)
        return self._op("Mul", self.activation(gates, self._config.hidden_act), values)

    def _route(self, hidden: str, module: str) -> tuple[str, str]:
        """Each token's experts and their weights. The router is never quantised."""
        op, config = self._op, self._config
        logits = op("MatMul", hidden, self._weight(f"{module}.router"))  # [tokens, experts]
        scores = op("Softmax" if config.router_activation == "softmax" else "Sigmoid", logits)
        ranked = op("Add", scores, self._weight(f"{module}.router_bias")) if config.expert_bias else scores
        if 0 < config.expert_groups_per_token < config.num_expert_groups:
            ranked = self._within_best_groups(ranked)
        _, chosen = self._writer.top_k(ranked, [config.num_experts_per_token])
        weights = op("GatherElements", scores, chosen, axis=1)
        if normalizes_weights(config):
            weights = op("Div", weights, op("Add", op("ReduceSum", weights, [1]), SUM_EPSILON))
        return chosen, op("Mul", weights, float(config.expert_weight_scale))

    def _within_best_groups(self, scores: str) -> str:
        """The scores of the experts in the other groups become minus infinity."""
        op, config = self._op, self._config
        groups = config.expert_groups_per_token
        grouped = op("Reshape", scores, [0, config.num_expert_groups, -1])
        num_scoring = config.experts_scoring_a_group or max(config.num_experts_per_token // groups, 1)
        best_in_group, _ = self._writer.top_k(grouped, [num_scoring])
        group_scores = op("ReduceSum", best_in_group, [2], keepdims=0)  # [tokens, groups]
        _, best_groups = self._writer.top_k(group_scores, [groups])
        closed = op("Expand", -np.inf, op("Shape", group_scores))
        bias = op("ScatterElements", closed, best_groups, op("Expand", 0.0, op("Shape", best_groups)), axis=1)
        return op("Reshape", op("Add", grouped, op("Unsqueeze", bias, [2])), [0, -1])

    def _weight(self, name: str) -> str:
        if name not in self._written:
            self._written.add(self._writer.weight(name, self._weights.read(name)))
        return name

    def _joined(self, modules: tuple[str, ...], first_scale: float = 1.0) -> tuple[Floats, Floats | None]:
        """The matrices of these layers side by side, and their biases if they have any."""

        def join(kind: str) -> Floats:
            parts = [self._weights.read(f"{module}.{kind}") for module in modules]
            if first_scale != 1:
                parts[0] = parts[0] * np.float32(first_scale)
            return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)

        return join("weight"), join("bias") if f"{modules[0]}.bias" in self._weights else None

    def _bits_of(self, module: str) -> int:
        """The output layer and the heads would lose too much in 4 bits."""
        return self._bits if module.startswith("transformer.layers.") else max(self._bits, 8)

    def _product(self, name: str, matrix: Floats, bias_values: Floats | None) -> Product:
        op, writer, bits = self._op, self._writer, self._bits_of(name)
        bias = "" if bias_values is None else writer.weight(f"{name}.bias", bias_values)
        if bits < 32:
            return self._quantized_product(name, len(matrix), quantize(matrix, bits), bias)
        weight = writer.weight(f"{name}.weight", matrix)
        if bias:
            return Product(lambda hidden: op("Add", op("MatMul", hidden, weight), bias))
        return Product(lambda hidden: op("MatMul", hidden, weight))

    def _quantized_product(self, name: str, inputs: int, quantized: Quantized, bias: str) -> Product:
        op, writer, bits = self._op, self._writer, self._bits_of(name)
        outputs, _, block_size = quantized.values.shape
        values = writer.weight(f"{name}.weight", in_nibbles(quantized.values) if bits == 4 else quantized.values)
        scales = writer.weight(f"{name}.scales", quantized.scales)
        zero_points = writer.weight(f"{name}.zero_points", in_nibbles(quantized.zero_points)) if bits == 4 else ""
        attributes: dict[str, Any] = {"K": inputs, "N": outputs, "bits": bits, "block_size": block_size}

        def multiply(hidden: str) -> str:
            operands = hidden, values, scales, zero_points, "", bias
            return op("com.microsoft.MatMulNBits", *operands, accuracy_level=_IN_8_BITS, **attributes)

        def columns(ids: str) -> str:
            steps = op("Sub", op("Cast", op("Gather", values, ids), to=TensorProto.FLOAT), float(2 ** (bits - 1)))
            blocks = op("Mul", steps, op("Unsqueeze", op("Gather", scales, ids), [2]))  # [tokens, blocks, block size]
            return op("Slice", op("Reshape", blocks, [0, -1]), [0], [inputs], [1])

        return Product(multiply, columns)
