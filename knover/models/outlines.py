"""All that is known of a model without its layers: how its input is laid out, its head, and its weights' shapes.

Each model derives from its outline. A job on ONNX Runtime uses the outline alone, and so does not import Paddle.
"""

from typing import Any, ClassVar, NamedTuple

import numpy as np

from knover.config.embedding_options import EmbeddingOptions
from knover.config.model_config import ModelConfig
from knover.data.batch import Ints, Sequences
from knover.models import weight_shapes as shapes
from knover.models.layout import Layout
from knover.models.options import NSPOptions, PlatoOptions
from knover.models.weight_shapes import Shapes

HEAD_EPSILON = 1e-5
SUM_EPSILON = 1e-20
"""Added to the sum of a token's expert weights."""

LATENT_COUNTS = "latent_counts"
"""The name of Plato's term that sums each latent value's probability over the examples."""


class OnnxHead(NamedTuple):
    """What a model's `logits` computes, by the names of its modules, so that the ONNX back end can do the same."""

    output_layer: str
    """A VocabularyHead or, after a pooler, a Linear with any number of outputs. Empty: the hidden states."""
    pooler: str | None = None
    """A Linear, which is followed by the activation pooler_act."""
    unused: tuple[str, ...] = ()
    """The starts of the names of the weights that inference does not need. Any other unread weight is an error."""


class ModelOutline:
    onnx_head: ClassVar[OnnxHead | None] = None
    """Without one, the model runs only on Paddle."""

    def __init__(self, config: ModelConfig, heads: Any, mask_id: int | None) -> None:
        """`heads` holds the options that the model's spec declares, or is None if it declares none."""
        self.config = config
        self.heads = heads
        self.mask_id = mask_id

    @property
    def shape(self) -> ModelConfig:
        """The earlier name of `config`, which plugins may still use."""
        return self.config

    def weight_shapes(self) -> Shapes:
        return shapes.transformer("transformer", self.config)


class GeneratorOutline(ModelOutline):
    onnx_head = OnnxHead("lm_head")

    @property
    def has_latent(self) -> bool:
        return False

    @property
    def has_latent_token(self) -> bool:
        """Whether the latent value is a token before each context. Otherwise it enters where the reply starts."""
        return self.has_latent

    @property
    def num_latents(self) -> int:
        """Each context is answered once for each latent value."""
        return 1

    @property
    def needs_wrong_pairs(self) -> bool:
        """Whether the loss also needs each context with another example's reply."""
        return False

    def layout(self, sequences: Sequences) -> Layout:
        is_causal = self.config.context_attention == "causal"
        prefix_lengths = np.zeros_like(sequences.lengths) if is_causal else sequences.context_lengths
        return Layout.of(sequences, prefix_lengths, self.has_latent_token)

    def weight_shapes(self) -> Shapes:
        return super().weight_shapes() | shapes.vocabulary_head("lm_head", self.config)


class PlatoOutline(GeneratorOutline):
    heads: PlatoOptions
    onnx_head = OnnxHead("lm_head", unused=("latent.pooler.", "latent.bias", "bow_head.", "nsp_head.", "clusters."))

    @property
    def has_latent(self) -> bool:
        return True

    @property
    def has_latent_token(self) -> bool:
        return self.heads.latent_position == "context"

    @property
    def num_latents(self) -> int:
        return self.config.latent_type_size

    @property
    def needs_wrong_pairs(self) -> bool:
        return self.heads.use_nsp

    def weight_shapes(self) -> Shapes:
        config, latents = self.config, self.num_latents
        found = super().weight_shapes() | {"latent.embedding": (config.emb_size, latents), "latent.bias": (latents,)}
        found |= shapes.linear("latent.pooler", config.hidden_size, config.emb_size)
        if self.heads.latent_assignment == "clusters":
            found |= {"clusters.token_scores": (config.vocab_size * latents,), "clusters.bias": (latents,)}
        if self.heads.use_bow:
            found |= shapes.vocabulary_head("bow_head", config)
        if self.heads.use_nsp:
            found |= shapes.pair_head("nsp_head", config)
        return found


class RerankerOutline(ModelOutline):
    heads: NSPOptions
    onnx_head = OnnxHead("nsp_head.classifier", pooler="nsp_head.pooler", unused=("lm_head.",))

    def layout(self, sequences: Sequences) -> tuple[Layout, Ints]:
        """The layout, and for each sequence the index of the token that is pooled."""
        if self.heads.attention_style == "bidirectional":
            return Layout.of(sequences, sequences.lengths), sequences.starts
        if self.heads.attention_style == "causal":
            return Layout.of(sequences, np.zeros_like(sequences.lengths)), sequences.ends - 1
        return Layout.of(sequences, sequences.context_lengths), sequences.ends - 1

    def weight_shapes(self) -> Shapes:
        found = super().weight_shapes() | shapes.pair_head("nsp_head", self.config)
        if self.heads.use_mlm:
            found |= shapes.vocabulary_head("lm_head", self.config)
        return found


class EncoderOutline(ModelOutline):
    heads: EmbeddingOptions
    onnx_head = OnnxHead("")

    def layout(self, sequences: Sequences) -> Layout:
        if self.config.context_attention == "causal":
            return Layout.of(sequences, np.zeros_like(sequences.lengths))
        return Layout.of(sequences, sequences.lengths)


def normalizes_weights(config: ModelConfig) -> bool:
    """Whether the weights of a token's experts are divided by their sum."""
    # A softmax over the chosen experts alone equals the softmax over all, normalised like that.
    is_softmax_of_chosen = config.router_activation == "softmax" and not config.router_pre_softmax
    return is_softmax_of_chosen or (config.normalize_expert_weights and config.num_experts_per_token > 1)
