"""PLATO: a generator with a discrete latent variable whose token precedes the context."""

from collections.abc import Sequence

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from knover.common.seeds import random_stream
from knover.config.model_config import ModelConfig
from knover.data.batch import Batch, Ints, Sequences
from knover.models.base import OnnxHead, Term
from knover.models.heads import PairHead, VocabularyHead, count_correct, cross_entropies
from knover.models.layers import Linear, Module, zeros
from knover.models.layout import Layout
from knover.models.options import PlatoOptions
from knover.models.unified_transformer import UnifiedTransformer
from knover.runtime.tensors import take, tensor

_GUMBEL_TEMPERATURE = 0.67


class Latent(Module):
    """The latent values' embeddings, which are also the output layer that predicts them."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.pooler = Linear(config.hidden_size, config.emb_size)
        self.embedding = self.create_parameter([config.emb_size, config.latent_type_size], zeros())
        self.bias = self.create_parameter([config.latent_type_size], is_bias=True)

    def forward(self, hidden: Tensor) -> Tensor:
        """The posterior's logits: [sequences, hidden_size] -> [sequences, latent values]."""
        return (F.tanh(self.pooler(hidden)) @ self.embedding + self.bias).astype("float32")

    def embed(self, weights: Tensor) -> Tensor:
        """[sequences, latent values] -> [sequences, emb_size]"""
        embedded: Tensor = paddle.matmul(weights, self.embedding, transpose_y=True)
        return embedded


class Plato(UnifiedTransformer):
    heads: PlatoOptions
    onnx_head = OnnxHead("lm_head", unused=("latent.pooler.", "latent.bias", "bow_head.", "nsp_head."))

    def __init__(self, config: ModelConfig, heads: PlatoOptions, mask_id: int | None) -> None:
        super().__init__(config, heads, mask_id)
        self.latent = Latent(config)
        if heads.use_bow:
            self.bow_head = VocabularyHead(config)
        if heads.use_nsp:
            self.nsp_head = PairHead(config)

    @property
    def has_latent(self) -> bool:
        return True

    @property
    def num_latents(self) -> int:
        return self.config.latent_type_size

    @property
    def needs_wrong_pairs(self) -> bool:
        return self.heads.use_nsp

    def forward(self, batch: Batch) -> dict[str, Term]:
        recognised = self._recognise(batch.sequences)
        latent_logits = self.latent(recognised)
        label_states, latent_states = self._generate(batch, latent_logits)
        terms = self.language_terms(label_states, batch)
        if self.heads.use_bow:
            terms["bow_loss"] = self._bag_of_words_term(latent_states, batch)
        log_posterior = latent_logits - paddle.logsumexp(latent_logits, axis=-1, keepdim=True)
        entropy_weight = self.heads.entropy_loss_coef if self.heads.use_entropy else 0.0
        terms["entropy_loss"] = Term((log_posterior.exp() * log_posterior).sum(), "examples", entropy_weight)
        if batch.wrong_pairs is not None:
            terms |= self._selection_terms(recognised, self._recognise(batch.wrong_pairs))
        return terms

    def label_states(self, batch: Batch) -> Tensor:
        return self._generate(batch, self.latent(self._recognise(batch.sequences)))[0]

    def embed(self, sequences: Sequences, latent_ids: Ints) -> Tensor:
        if not len(latent_ids):
            return super().embed(sequences, latent_ids)
        one_hot = tensor(np.eye(self.num_latents, dtype=np.float32)[latent_ids])
        return self._with_latent(sequences, self.latent.embed(one_hot))

    def _with_latent(self, sequences: Sequences, latent: Tensor) -> Tensor:
        embedded = self.transformer.embeddings(sequences)
        return paddle.concat([embedded, latent.astype(embedded.dtype)])

    def _recognise(self, sequences: Sequences) -> Tensor:
        """[sequences, hidden_size]: the state of a MASK in the latent token's place, which sees the reply too."""
        mask = self.transformer.embeddings.of_tokens(np.full(len(sequences), self.mask_id))
        layout = Layout.of(sequences, sequences.lengths, with_latent=True)
        return self.transformer.encode(
            self._with_latent(sequences, mask), sequences.pos_ids, layout, _latent_indices(sequences)
        )

    def _generate(self, batch: Batch, latent_logits: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden states at the labels, and those of the latent tokens."""
        if self.training:  # without the noise, evaluation and scoring repeat exactly
            latent_logits = latent_logits + self._gumbel_noise(batch.seeds)
        latent = self.latent.embed(F.softmax(latent_logits / _GUMBEL_TEMPERATURE))
        sequences, labels = batch.sequences, len(batch.label_places)
        wanted = np.append(batch.label_places, _latent_indices(sequences))
        hidden = self.transformer.encode(
            self._with_latent(sequences, latent), sequences.pos_ids, self.layout(sequences), wanted
        )
        return hidden[:labels], hidden[labels:]

    def _gumbel_noise(self, seeds: Sequence[int]) -> Tensor:
        return tensor(
            np.array([random_stream(seed, "latent").gumbel(size=self.num_latents) for seed in seeds], np.float32)
        )

    def _bag_of_words_term(self, latent_states: Tensor, batch: Batch) -> Term:
        """The latent token alone predicts every token of the reply, with one softmax for each example."""
        logits = self.bow_head(latent_states, self.token_embeddings).astype("float32")
        owners = batch.sequences.owners[batch.label_places[batch.label_is_reply]]
        chosen = take(logits.flatten(), owners * self.config.vocab_size + batch.label_ids[batch.label_is_reply])
        return Term((take(paddle.logsumexp(logits, axis=-1), owners) - chosen).sum(), "reply_labels", weight=1.0)

    def _selection_terms(self, right: Tensor, wrong: Tensor) -> dict[str, Term]:
        logits = self.nsp_head(paddle.concat([right, wrong]))
        classes = np.repeat([1, 0], len(right))
        return {
            "nsp_loss": Term(cross_entropies(logits, classes).sum() / 2, "examples", weight=1.0),
            "nsp_acc": Term(count_correct(logits, classes) / 2, "examples"),
        }


def _latent_indices(sequences: Sequences) -> Ints:
    """The latent tokens come after all the others."""
    return len(sequences.token_ids) + np.arange(len(sequences))
