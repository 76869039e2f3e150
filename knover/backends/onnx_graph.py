"""The transformer as an ONNX graph: the twin of `knover.models`, for inference. docs/onnx.md has its interface."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from knover.backends.onnx_writer import GraphWriter
from knover.backends.quantization import quantize
from knover.checkpoint.exported import ONNX_GRAPH, ONNX_WEIGHTS
from knover.config.model_config import ModelConfig
from knover.models.heads import HEAD_EPSILON
from knover.models.rotary import frequencies
from knover.runtime.attention import MASKED
from knover.runtime.tensors import Floats

GRAPH_VERSION = 1
"""Raise it when a conversion gives another graph, so that the cached ones are not used."""

_TABLES = {"token": "token_ids", "token_type": "type_ids", "position": "pos_ids", "role": "role_ids"}
_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "gelu": ("Gelu", {}),
    "gelu_new": ("Gelu", {"approximate": "tanh"}),
    "relu": ("Relu", {}),
    "tanh": ("Tanh", {}),
    "sigmoid": ("Sigmoid", {}),
    "elu": ("Elu", {}),
    "leaky_relu": ("LeakyRelu", {}),
}


def write_graph(
    folder: Path, config: ModelConfig, names: Collection[str], read: Callable[[str], Floats], int8: bool
) -> None:
    """`names` are the model's weights. One at a time is in memory."""
    with (folder / ONNX_WEIGHTS).open("wb") as file:
        writer = GraphWriter(file)
        _Translator(writer, config, names, read, int8).model()
    (folder / ONNX_GRAPH).write_bytes(writer.serialized())


class _Queries(NamedTuple):
    """Where some rows' queries go in the grid of attention, and what they see there."""

    to_grid: str
    to_rows: str
    mask: str


class _Translator:
    """Hidden states are [1, rows, width], as RotaryEmbedding wants them."""

    def __init__(
        self,
        writer: GraphWriter,
        config: ModelConfig,
        names: Collection[str],
        read: Callable[[str], Floats],
        int8: bool,
    ) -> None:
        self._writer, self._op = writer, writer.op
        self._config = config
        self._names, self._read = names, read
        self._int8 = int8
        self._products: dict[str, Callable[[str], str]] = {}
        self._written: set[str] = set()

    def model(self) -> None:
        op, writer, config = self._op, self._writer, self._config
        hidden = op("Unsqueeze", self._embeddings(), [0])
        if config.emb_mapping_in:
            hidden = self._linear(hidden, "transformer.mapping")
        hidden = self._steps(hidden, config.pre_encoder_cmd, "transformer.before_layers")

        lines, columns = (writer.input(name, np.int64, ["rows"]) for name in ("lines", "columns"))
        visible = writer.input("visible", np.bool_, ["rows", "cache_columns"])
        wanted = writer.input("wanted", np.int64, ["wanted"])
        self._cells = op("Concat", op("Unsqueeze", columns, [1]), op("Unsqueeze", lines, [1]), axis=1)
        mask = op("Where", visible, np.zeros((), np.float32), np.array(MASKED))
        queries = self._queries(lines, mask)
        for depth in range(config.num_hidden_layers - 1):
            hidden = self._layer(hidden, depth, queries)
        queries = self._queries(op("Gather", lines, wanted), op("Gather", mask, wanted))
        hidden = self._layer(hidden, config.num_hidden_layers - 1, queries, wanted)
        hidden = self._steps(hidden, config.preprocess_cmd, "transformer.after_layers")

        is_generator = "nsp_head.classifier.weight" not in self._names
        logits = self._vocabulary_head(hidden) if is_generator else self._pair_head(hidden)
        writer.output(op("Squeeze", logits, [0], name="logits"), ["wanted", config.vocab_size if is_generator else 2])

    def _embeddings(self) -> str:
        op, writer = self._op, self._writer
        total = ""
        for table, ids in _TABLES.items():
            name = f"transformer.embeddings.{table}.weight"
            if name in self._names:
                values = self._read(name)
                if table == "role":  # for data without roles, whose id is -1
                    values = np.pad(values, ((0, 1), (0, 0)))
                rows = op("Gather", writer.weight(name, values), writer.input(ids, np.int64, ["tokens"]))
                total = op("Add", total, rows) if total else rows
        has_latents = "latent.embedding" in self._names
        if has_latents:
            table = writer.weight("latent.embedding", self._read("latent.embedding").T)
            total = op("Concat", total, op("Gather", table, writer.input("latent_ids", np.int64, ["slots"])), axis=0)
        if self._config.position_type == "rotary":
            positions = writer.input("pos_ids", np.int64, ["tokens"])
            if has_latents:
                positions = op("Concat", positions, op("Mul", "latent_ids", 0), axis=0)
            positions = op("Cast", op("Reshape", positions, [1, -1, 1]), to=TensorProto.FLOAT)
            angles = op("Mul", positions, frequencies(self._config))
            self._rotation = op("Cos", angles), op("Sin", angles)
        return total

    def _queries(self, lines: str, mask: str) -> _Queries:
        """As HeadGrid: the grid is [lines, groups, heads in a group x most rows on a line]."""
        op = self._op
        heads, groups = self._config.num_attention_heads, self._config.num_key_value_heads
        num_lines = op("Shape", "keys.0", start=1, end=2)
        line = op("Unsqueeze", lines, [1])
        is_on_line = op("Cast", op("Equal", line, op("Range", 0, op("Squeeze", num_lines), 1)), to=TensorProto.INT64)
        place = op("GatherElements", op("CumSum", is_on_line, 0, exclusive=1), line, axis=1)
        width = op("Add", op("ReduceMax", place, [0], keepdims=0), 1)
        padding = op("Expand", 0, op("Concat", num_lines, width, axis=0))
        rows = op("Range", 0, op("Size", lines), 1)
        grid = op("Unsqueeze", op("ScatterND", padding, op("Concat", line, place, axis=1), rows), [1])
        to_grid = op("Reshape", op("Add", op("Mul", grid, heads), np.arange(heads)[:, None]), [0, groups, -1])
        to_rows = op("Add", op("Mul", op("Add", op("Mul", line, heads), np.arange(heads)), width), place)
        return _Queries(to_grid, to_rows, op("Gather", mask, op("Tile", grid, [1, 1, heads // groups])))

    def _layer(self, hidden: str, depth: int, queries: _Queries, wanted: str = "") -> str:
        op, config = self._op, self._config
        layer = f"transformer.layers.{depth // config.n_layer_per_block}"
        before, after = config.preprocess_cmd, config.postprocess_cmd
        attended = self._attention(
            self._steps(hidden, before, f"{layer}.before_attention"), layer, depth, queries, wanted
        )
        residual = op("Gather", hidden, wanted, axis=1) if wanted else hidden
        hidden = self._steps(attended, after, f"{layer}.after_attention", residual)

        inner = self._steps(hidden, before, f"{layer}.before_mlp")
        if config.gated_mlp:
            both = self._linear(inner, f"{layer}.mlp.gate", f"{layer}.mlp.up")
            gate, up = self._writer.split(both, [config.inner_hidden_size] * 2)
            inner = op("Mul", self._activation(gate), up)
        else:
            inner = self._activation(self._linear(inner, f"{layer}.mlp.up"))
        return self._steps(self._linear(inner, f"{layer}.mlp.down"), after, f"{layer}.after_mlp", hidden)

    def _attention(self, hidden: str, layer: str, depth: int, queries: _Queries, wanted: str) -> str:
        op, config = self._op, self._config
        heads, groups = config.num_attention_heads, config.num_key_value_heads
        projected = self._linear(hidden, *(f"{layer}.attention.{part}" for part in ("query", "key", "value")))
        query, key, value = self._writer.split(
            projected, [heads * config.key_size, groups * config.key_size, groups * config.value_size]
        )
        if config.position_type == "rotary":
            query = op("RotaryEmbedding", query, *self._rotation, num_heads=heads)
            key = op("RotaryEmbedding", key, *self._rotation, num_heads=groups)
        if wanted:
            query = op("Gather", query, wanted, axis=1)
        query = op("Gather", op("Reshape", query, [-1, config.key_size]), queries.to_grid)
        # ONNX Runtime folds these two transposes into the products' strides, so the cache is read where it lies.
        keys = op("Transpose", self._stored(f"keys.{depth}", key, config.key_size), perm=[1, 2, 3, 0])
        values = op("Transpose", self._stored(f"values.{depth}", value, config.value_size), perm=[1, 2, 0, 3])
        weights = op("Softmax", op("Add", op("MatMul", query, keys), queries.mask))
        mixed = op("Gather", op("Reshape", op("MatMul", weights, values), [-1, config.value_size]), queries.to_rows)
        return self._linear(op("Reshape", mixed, [1, -1, heads * config.value_size]), f"{layer}.attention.output")

    def _stored(self, name: str, rows: str, size: int) -> str:
        """The cache with these rows in it. Bound to the input's memory, the output is written in place."""
        groups = self._config.num_key_value_heads
        dimensions: list[str | int] = ["cache_columns", "cache_lines", groups, size]
        cache = self._writer.input(name, np.float32, dimensions)
        self._writer.output(f"new_{name}", dimensions)
        rows = self._op("Reshape", rows, [-1, groups, size])
        return self._op("ScatterND", cache, self._cells, rows, name=f"new_{name}")

    def _vocabulary_head(self, hidden: str) -> str:
        config = self._config
        if config.head_transform:
            hidden = self._activation(self._linear(hidden, "lm_head.dense"))
            hidden = self._steps(hidden, config.post_cls_cmd, "lm_head.steps", epsilon=HEAD_EPSILON)
        return self._linear(hidden, "lm_head")

    def _pair_head(self, hidden: str) -> str:
        return self._linear(self._op("Tanh", self._linear(hidden, "nsp_head.pooler")), "nsp_head.classifier")

    def _steps(self, hidden: str, command: str, module: str, residual: str = "", epsilon: float = 0.0) -> str:
        is_rms = self._config.norm_type == "rms_norm"
        for step in command:
            if step == "n":
                weights = (self._vector(f"{module}.norm.{kind}") for kind in ("weight", "bias")[: 2 - is_rms])
                kind = "RMSNormalization" if is_rms else "LayerNormalization"
                hidden = self._op(kind, hidden, *weights, epsilon=epsilon or self._config.epsilon)
            elif step == "a" and residual:
                hidden = self._op("Add", hidden, residual)
        return hidden

    def _activation(self, hidden: str) -> str:
        if self._config.hidden_act in ("silu", "swish"):
            return self._op("Mul", hidden, self._op("Sigmoid", hidden))
        kind, attributes = _ACTIVATIONS[self._config.hidden_act]
        return self._op(kind, hidden, **attributes)

    def _vector(self, name: str) -> str:
        if name not in self._written:
            self._written.add(self._writer.weight(name, self._read(name)))
        return name

    def _linear(self, hidden: str, *modules: str) -> str:
        """Several layers on one input are one product. Layers that share weights write them once."""
        if modules[0] not in self._products:
            self._products[modules[0]] = self._product(modules)
        return self._products[modules[0]](hidden)

    def _product(self, modules: tuple[str, ...]) -> Callable[[str], str]:
        op, writer, name = self._op, self._writer, modules[0]
        matrix = self._joined(modules, "weight")
        bias = writer.weight(f"{name}.bias", self._joined(modules, "bias")) if f"{name}.bias" in self._names else ""
        if self._int8:
            values, scales = quantize(matrix)
            operands = writer.weight(f"{name}.weight", values), writer.weight(f"{name}.scales", scales), "", "", bias
            sizes: dict[str, Any] = {"K": matrix.shape[0], "N": matrix.shape[1], "block_size": values.shape[2]}
            return lambda hidden: op("MatMulNBits", hidden, *operands, bits=8, accuracy_level=4, **sizes)
        weight = writer.weight(f"{name}.weight", matrix)
        return lambda hidden: op("Add", op("MatMul", hidden, weight), bias) if bias else op("MatMul", hidden, weight)

    def _joined(self, modules: tuple[str, ...], kind: str) -> Floats:
        if (modules, kind) == (("lm_head",), "weight") and self._config.weight_sharing:
            return self._read("transformer.embeddings.token.weight").T
        parts = [self._read(f"{module}.{kind}") for module in modules]
        if modules[0].endswith(".query"):
            parts[0] = parts[0] * np.float32(self._config.key_size**-0.5)
        return np.concatenate(parts, axis=-1)
