"""The ONNX twin of models/attention.py and models/rotary.py. The graph calls slots lines, and positions columns."""

from functools import cache
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from knover.backends.onnx_layers import Layers
from knover.backends.onnx_writer import GraphWriter
from knover.config.model_config import ModelConfig
from knover.models import rotary

_MASKED = -1e9
"""Added to the score of a key that a query may not see."""


class _Padding(NamedTuple):
    """Indices for Gather, between queries as [tokens * heads] and as [slots, kv_heads, heads in a group * length].

    The heads that share a key head lie end to end, so that they meet its keys in one product.
    """

    pad: str
    unpad: str
    tokens: str
    """[slots, 1, heads in a group * length]: the token that each padded query comes from."""


class Attention:
    """Indices, masks and rotations are added to the graph when a layer first needs them, and then shared."""

    def __init__(self, writer: GraphWriter, layers: Layers, config: ModelConfig, has_latents: bool) -> None:
        self._writer, self._op = writer, writer.op
        self._layers = layers
        self._config = config
        self._has_latents = has_latents
        self._slots = writer.input("lines", np.int64, ["rows"])
        self._positions = self._op("Unsqueeze", writer.input("columns", np.int64, ["rows"]), [1])
        self._visible_input = writer.input("visible", np.bool_, ["rows", "cache_columns"])
        self._cache_index = self._op("Concat", self._positions, self._op("Unsqueeze", self._slots, [1]), axis=1)
        self._padding = cache(self._new_padding)
        self._visible = cache(self._new_visible)
        self._mask = cache(self._new_mask)
        self._rotation = cache(self._new_rotation)

    def __call__(self, hidden: str, module: str, depth: int, wanted: str) -> str:
        """[1, tokens, hidden_size] to the same, or, if `wanted` names some tokens, to [1, wanted, hidden_size]."""
        return self._layers.linear(self._attend(hidden, module, depth, wanted), f"{module}.output")

    def _attend(self, hidden: str, module: str, depth: int, wanted: str) -> str:
        """[1, tokens or wanted, heads * value_size]"""
        op, config = self._op, self._config
        query, key, value = self._split(self._project(hidden, module), module)
        if config.is_rotary(depth):
            query = self._rotate(query, config.num_attention_heads, depth)
            key = self._rotate(key, config.num_key_value_heads, depth)
        if wanted:
            query = op("Gather", query, wanted, axis=1)
        padding = self._padding(wanted)
        query = op("Gather", op("Reshape", query, [-1, config.key_size]), padding.pad)

        # ONNX Runtime folds these two transposes into the products' strides, so the cache is not copied.
        keys = op("Transpose", self._cached(f"keys.{depth}", key, config.key_size), perm=[1, 2, 3, 0])
        values = op("Transpose", self._cached(f"values.{depth}", value, config.value_size), perm=[1, 2, 0, 3])
        scores = self._layers.softcap(op("MatMul", query, keys), config.attention_softcap)
        weights = op("Softmax", op("Add", scores, self._mask(config.window(depth), wanted)))

        output = op("Gather", op("Reshape", op("MatMul", weights, values), [-1, config.value_size]), padding.unpad)
        return op("Reshape", output, [1, -1, config.num_attention_heads * config.value_size])

    def _project(self, hidden: str, module: str) -> str:
        """Queries, keys and values side by side."""
        scale_in_weights = 1.0 if self._config.qk_norm else self._config.attention_scale  # a norm would undo it
        modules = f"{module}.query", f"{module}.key", f"{module}.value"
        return self._layers.linear(hidden, *modules, first_scale=scale_in_weights)

    def _split(self, projected: str, module: str) -> tuple[str, str, str]:
        """Scaled queries, keys and values, each [1, tokens, heads * size]."""
        config = self._config
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        sizes = [heads * config.key_size, kv_heads * config.key_size, kv_heads * config.value_size]
        query, key, value = self._writer.split(projected, 3, sizes)
        if config.qk_norm:
            query = self._op("Mul", self._head_norm(query, f"{module}.query_norm", heads), config.attention_scale)
            key = self._head_norm(key, f"{module}.key_norm", kv_heads)
        return query, key, value

    def _head_norm(self, states: str, module: str, heads: int) -> str:
        size = self._config.key_size
        normalised = self._layers.norm(self._op("Reshape", states, [-1, size]), module, self._config.epsilon)
        return self._op("Reshape", normalised, [1, -1, heads * size])

    def _rotate(self, states: str, heads: int, depth: int) -> str:
        config = self._config
        return self._op(
            "RotaryEmbedding",
            states,
            *self._rotation(rotary.has_local_rope(config, depth)),
            num_heads=heads,
            interleaved=int(config.rope_interleaved),
            rotary_embedding_dim=config.rotary_size,
        )

    def _cached(self, name: str, states: str, size: int) -> str:
        """The cache with these tokens in it. Bound to the input's memory, the output is written in place."""
        states = self._op("Reshape", states, [-1, self._config.num_key_value_heads, size])
        return self._op("ScatterND", self._declare_cache(name, size), self._cache_index, states, name=f"new_{name}")

    def _declare_cache(self, name: str, size: int) -> str:
        shape: list[str | int] = ["cache_columns", "cache_lines", self._config.num_key_value_heads, size]
        self._writer.output(f"new_{name}", shape)
        return self._writer.input(name, np.float32, shape)

    def _new_padding(self, wanted: str) -> _Padding:
        op = self._op
        heads, kv_heads = self._config.num_attention_heads, self._config.num_key_value_heads
        slots = op("Gather", self._slots, wanted) if wanted else self._slots
        slot = op("Unsqueeze", slots, [1])  # [tokens, 1]
        num_slots = op("Shape", "keys.0", start=1, end=2)
        is_in_slot = op("Cast", op("Equal", slot, op("Range", 0, op("Squeeze", num_slots), 1)), to=TensorProto.INT64)
        offset = op("GatherElements", op("CumSum", is_in_slot, 0, exclusive=1), slot, axis=1)  # [tokens, 1]
        length = op("Add", op("ReduceMax", offset, [0], keepdims=0), 1)

        zeros = op("Expand", 0, op("Concat", num_slots, length, axis=0))  # padding repeats token 0
        tokens = op("ScatterND", zeros, op("Concat", slot, offset, axis=1), op("Range", 0, op("Size", slots), 1))
        tokens = op("Unsqueeze", tokens, [1])  # [slots, 1, length]
        pad = op("Reshape", op("Add", op("Mul", tokens, heads), np.arange(heads)[:, None]), [0, kv_heads, -1])
        unpad = op("Add", op("Mul", op("Add", op("Mul", slot, heads), np.arange(heads)), length), offset)
        return _Padding(pad, unpad, op("Tile", tokens, [1, 1, heads // kv_heads]))

    def _new_mask(self, window: int, wanted: str) -> str:
        """What is added to the scores: [slots, 1, heads in a group * length, cache positions]."""
        added = self._op("Where", self._visible(window, wanted), 0.0, _MASKED)
        return self._op("Gather", added, self._padding(wanted).tokens)

    def _new_visible(self, window: int, wanted: str) -> str:
        """[tokens or wanted, cache positions]"""
        op, visible, positions = self._op, self._visible_input, self._positions
        if wanted:
            visible, positions = op("Gather", visible, wanted), op("Gather", positions, wanted)
        if window:
            # Other replies' tokens lie between a reply's own, so the distance is a count of visible positions.
            all_positions = op("Range", 0, op("Squeeze", op("Shape", visible, start=1)), 1)
            is_behind = op("And", visible, op("LessOrEqual", all_positions, positions))
            distance = op("CumSum", op("Cast", is_behind, to=TensorProto.INT64), 1, reverse=1)
            visible = op("And", visible, op("LessOrEqual", distance, window))
        return visible

    def _new_rotation(self, is_local: bool) -> tuple[str, str]:
        """The cosines and sines, as [1, tokens, pairs]."""
        op = self._op
        positions = self._writer.input("pos_ids", np.int64, ["tokens"])
        if self._has_latents:  # at position 0
            positions = op("Concat", positions, op("Mul", "latent_ids", 0), axis=0)
        angles = op("Mul", self._as_column(positions), self._frequencies(is_local))
        factor = float(rotary.attention_factor(self._config, is_local))
        return op("Mul", op("Cos", angles), factor), op("Mul", op("Sin", angles), factor)

    def _frequencies(self, is_local: bool) -> str:
        op, config = self._op, self._config
        short = self._writer.constant(rotary.frequencies(config, is_local))
        if is_local or not rotary.depends_on_length(config):
            return short
        lengths = self._as_column(self._writer.input("sequence_lengths", np.int64, ["rows"]))
        limit = config.rope_original_positions
        if config.rope_type == "longrope":
            long = rotary.frequencies(config, sequence_length=limit + 1)
            return op("Where", op("Greater", lengths, float(limit)), long, short)
        excess = op("Relu", op("Sub", op("Div", lengths, float(limit)), 1.0))
        stretch = op("Add", op("Mul", excess, float(config.rope_factor)), 1.0)
        return op("Mul", short, op("Pow", stretch, rotary.dynamic_exponents(config).astype(np.float32)))

    def _as_column(self, integers: str) -> str:
        """[tokens] -> [1, tokens, 1], in float32"""
        return self._op("Cast", self._op("Reshape", integers, [1, -1, 1]), to=TensorProto.FLOAT)
