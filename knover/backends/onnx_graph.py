"""A model as an ONNX graph: the twin of `knover.models`, for inference. docs/onnx.md has its inputs and outputs."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from knover.backends.compiled.graph import CompiledAttention, CompiledLayers
from knover.backends.compiled.library import InstructionSet
from knover.backends.onnx_attention import Attention
from knover.backends.onnx_layers import Layers, Weights
from knover.backends.onnx_writer import GraphWriter
from knover.backends.support import NotImplementedInOnnx, why_onnx_cannot
from knover.checkpoint.exported import ONNX_GRAPH, ONNX_WEIGHTS
from knover.common.errors import some_of
from knover.config.model_config import ModelConfig
from knover.models.outlines import HEAD_EPSILON, GeneratorOutline, ModelOutline, OnnxHead
from knover.runtime.tensors import Floats

_BITS = {"none": 32, "int8": 8, "int4": 4}
_TOKEN_TABLE = "transformer.embeddings.token.weight"
_LATENT_TABLE = "latent.embedding"
_OTHER_TABLES = {"token_type": "type_ids", "position": "pos_ids", "role": "role_ids"}


def write_graph(
    folder: Path,
    model: ModelOutline,
    read: Callable[[str], Floats],
    quantization: str,
    instructions: InstructionSet | None = None,
) -> None:
    """`read` gives a weight by its name; one at a time is in memory. Raises NotImplementedInOnnx.

    With `instructions`, the graph needs the kernels that were compiled for them. Otherwise it runs anywhere.
    """
    config, head = model.config, model.onnx_head
    if unsupported := why_onnx_cannot(config):
        raise NotImplementedInOnnx(unsupported)
    if head is None:
        raise NotImplementedInOnnx(f"{type(model).__name__}, which declares no onnx_head")
    shapes = model.weight_shapes()
    weights = Weights(shapes, read)
    with (folder / ONNX_WEIGHTS).open("wb") as file:
        writer = GraphWriter(file)
        has_latent_token = isinstance(model, GeneratorOutline) and model.has_latent_token
        bits = _BITS[quantization]
        if instructions:
            layers: Layers = CompiledLayers(writer, config, weights, bits, instructions)
            attention: Attention = CompiledAttention(writer, layers, config, has_latent_token)
        else:
            layers = Layers(writer, config, weights, bits)
            attention = Attention(writer, layers, config, has_latent_token)
        graph = _Graph(writer, config, weights, layers, head, has_latent_token)
        logits = graph.head(graph.transformer(attention))
        num_outputs = config.vocab_size if head.output_layer else config.hidden_size
        if head.pooler and head.output_layer:
            num_outputs = shapes[f"{head.output_layer}.weight"][1]
        writer.output(writer.op("Squeeze", logits, [0], name="logits"), ["wanted", num_outputs])
    # A weight that was not read belongs to something that Paddle computes and this graph would leave out.
    if unread := sorted(name for name in weights.unread if not name.startswith(head.unused)):
        raise NotImplementedInOnnx(f"a model that has the weights {some_of(unread)}")
    (folder / ONNX_GRAPH).write_bytes(writer.serialized())


class _Graph:
    """Hidden states are [1, tokens, hidden_size], as RotaryEmbedding wants them."""

    def __init__(
        self,
        writer: GraphWriter,
        config: ModelConfig,
        weights: Weights,
        layers: Layers,
        head: OnnxHead,
        has_latent_token: bool,
    ) -> None:
        self._has_latent_token = has_latent_token
        self._writer, self._op = writer, writer.op
        self._config = config
        self._weights = weights
        self._layers = layers
        self._head = head

    def transformer(self, attention: Attention) -> str:
        """[1, wanted, hidden_size]"""
        config, layers = self._config, self._layers
        hidden = self._op("Unsqueeze", self._embeddings(), [0])
        if config.emb_mapping_in:
            hidden = layers.linear(hidden, "transformer.mapping")
        hidden = layers.steps(hidden, config.pre_encoder_cmd, "transformer.before_layers")

        wanted = self._writer.input("wanted", np.int64, ["wanted"])
        for depth in range(config.num_hidden_layers):
            is_last = depth == config.num_hidden_layers - 1
            hidden = self._layer(hidden, attention, depth, wanted if is_last else "")
        return layers.steps(hidden, config.preprocess_cmd, "transformer.after_layers")

    def head(self, hidden: str) -> str:
        config, layers, head, module = self._config, self._layers, self._head, self._head.output_layer
        if head.pooler:
            hidden = layers.activation(layers.linear(hidden, head.pooler), config.pooler_act)
        if not module:  # an encoder gives its hidden states
            return hidden
        if head.pooler:
            return layers.linear(hidden, module)
        if config.head_transform:
            hidden = layers.activation(layers.linear(hidden, f"{module}.dense"), config.hidden_act)
            hidden = layers.steps(hidden, config.post_cls_cmd, f"{module}.steps", epsilon=HEAD_EPSILON)
        if config.weight_sharing:
            logits = layers.tied(module, _TOKEN_TABLE).multiply(hidden)
        else:
            logits = layers.linear(hidden, module)
        return layers.softcap(logits, config.final_logit_softcap)

    def _embeddings(self) -> str:
        """[tokens, emb_size]"""
        op, weights = self._op, self._weights
        total = self._token_embeddings()
        if self._config.scale_embeddings:
            total = op("Mul", total, math.sqrt(self._config.emb_size))
        for table, ids in _OTHER_TABLES.items():
            name = f"transformer.embeddings.{table}.weight"
            if name in weights:
                values = weights.read(name)
                if table == "role":  # data without roles has the id -1, which finds this row of zeros
                    values = np.pad(values, ((0, 1), (0, 0)))
                total = op("Add", total, self._lookup(name, values, ids))
        if self._has_latent_token:
            latents = self._lookup(_LATENT_TABLE, weights.read(_LATENT_TABLE).T, "latent_ids", "latents")
            total = op("Concat", total, latents, axis=0)
        elif _LATENT_TABLE in weights:  # a token without a latent value has the id -1, which finds the row of zeros
            values = np.pad(weights.read(_LATENT_TABLE).T, ((0, 1), (0, 0)))
            total = op("Add", total, self._lookup(_LATENT_TABLE, values, "token_latent_ids"))
        return total

    def _token_embeddings(self) -> str:
        """A tied table is read from the output layer where that is possible, so that it is stored once."""
        head = self._head
        is_tied = self._config.weight_sharing and head.output_layer and not head.pooler
        if is_tied and (columns := self._layers.tied(head.output_layer, _TOKEN_TABLE).columns):
            return columns(self._writer.input("token_ids", np.int64, ["tokens"]))
        return self._lookup(_TOKEN_TABLE, self._weights.read(_TOKEN_TABLE), "token_ids")

    def _lookup(self, name: str, table: Floats, ids: str, dimension: str = "tokens") -> str:
        return self._op("Gather", self._writer.weight(name, table), self._writer.input(ids, np.int64, [dimension]))

    def _layer(self, hidden: str, attention: Attention, depth: int, wanted: str) -> str:
        config, layers = self._config, self._layers
        block = depth // config.n_layer_per_block
        module = f"transformer.layers.{block}"
        before, after = config.preprocess_cmd, config.postprocess_cmd

        inputs = layers.steps(hidden, before, f"{module}.before_attention")
        attended = attention(inputs, f"{module}.attention", depth, wanted)
        residual = self._op("Gather", hidden, wanted, axis=1) if wanted else hidden
        hidden = layers.steps(attended, after, f"{module}.after_attention", residual)

        mlp = layers.experts if config.has_experts(block * config.n_layer_per_block) else layers.feed_forward
        outputs = mlp(layers.steps(hidden, before, f"{module}.before_mlp"), f"{module}.mlp")
        return layers.steps(outputs, after, f"{module}.after_mlp", hidden)
