"""The ONNX twins of models/layers.py and models/experts.py. A layer is known by the name of its module."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from onnx import TensorProto

from knover.backends.onnx_writer import GraphWriter
from knover.backends.quantization import quantize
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


class Layers:
    """Each method adds nodes to the graph, and returns the name of their result."""

    def __init__(self, writer: GraphWriter, config: ModelConfig, weights: Weights, int8: bool) -> None:
        self._writer, self._op = writer, writer.op
        self._config = config
        self._weights = weights
        self._int8 = int8
        # Layers that share their weights write them once.
        self._products: dict[str, Callable[[str], str]] = {}
        self._written: set[str] = set()

    def linear(self, hidden: str, *modules: str, first_scale: float = 1.0) -> str:
        """Several layers on one input are one product, with their outputs side by side.

        `first_scale` multiplies the first layer's output. It is folded into the weights.
        """
        name = modules[0]
        if name not in self._products:
            bias = self._joined(modules, "bias", first_scale) if f"{name}.bias" in self._weights else None
            self._products[name] = self._product(name, self._joined(modules, "weight", first_scale), bias)
        return self._products[name](hidden)

    def tied_linear(self, hidden: str, module: str, table: str) -> str:
        """An output layer whose matrix is an embedding table."""
        bias = self._weights.read(f"{module}.bias") if f"{module}.bias" in self._weights else None
        return self._product(module, self._weights.read(table).T, bias)(hidden)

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
                hidden = self._op("Add", hidden, residual)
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
        activation = self._config.hidden_act
        if self._config.gated_mlp:
            gate, up = self._writer.split(self.linear(hidden, f"{module}.gate", f"{module}.up"), parts=2)
            inner = self._op("Mul", self.activation(gate, activation), up)
        else:
            inner = self.activation(self.linear(hidden, f"{module}.up"), activation)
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
        best_in_group, _ = self._writer.top_k(grouped, [max(config.num_experts_per_token // groups, 1)])
        group_scores = op("ReduceSum", best_in_group, [2], keepdims=0)  # [tokens, groups]
        _, best_groups = self._writer.top_k(group_scores, [groups])
        closed = op("Expand", -np.inf, op("Shape", group_scores))
        bias = op("ScatterElements", closed, best_groups, op("Expand", 0.0, op("Shape", best_groups)), axis=1)
        return op("Reshape", op("Add", grouped, op("Unsqueeze", bias, [2])), [0, -1])

    def _weight(self, name: str) -> str:
        if name not in self._written:
            self._written.add(self._writer.weight(name, self._weights.read(name)))
        return name

    def _joined(self, modules: tuple[str, ...], kind: str, first_scale: float) -> Floats:
        parts = [self._weights.read(f"{module}.{kind}") for module in modules]
        if first_scale != 1:
            parts[0] = parts[0] * np.float32(first_scale)
        return np.concatenate(parts, axis=-1)

    def _product(self, name: str, matrix: Floats, bias_values: Floats | None) -> Callable[[str], str]:
        """Write the weights, and return a function that multiplies by them."""
        op, writer = self._op, self._writer
        bias = "" if bias_values is None else writer.weight(f"{name}.bias", bias_values)
        if self._int8:
            values, scales = quantize(matrix)
            operands = writer.weight(f"{name}.weight", values), writer.weight(f"{name}.scales", scales), "", "", bias
            sizes: dict[str, Any] = {"K": matrix.shape[0], "N": matrix.shape[1], "block_size": values.shape[2]}
            return lambda hidden: op("MatMulNBits", hidden, *operands, bits=8, accuracy_level=4, **sizes)
        weight = writer.weight(f"{name}.weight", matrix)
        if bias:
            return lambda hidden: op("Add", op("MatMul", hidden, weight), bias)
        return lambda hidden: op("MatMul", hidden, weight)
