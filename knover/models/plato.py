"""PLATO: a generator with a discrete latent variable, whose values stand for different kinds of reply."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from knover.common.seeds import random_stream
from knover.config.model_config import ModelConfig
from knover.data.batch import NO_LATENT, Batch, Ints, Sequences
from knover.models.base import Term
from knover.models.heads import PairHead, VocabularyHead, count_correct, cross_entropies
from knover.models.latent_clusters import ReplyClusters
from knover.models.layers import Linear, Module, zeros
from knover.models.layout import Layout
from knover.models.options import PlatoOptions
from knover.models.outlines import LATENT_COUNTS, PlatoOutline
from knover.models.unified_transformer import UnifiedTransformer
from knover.runtime.tensors import take, tensor

_GUMBEL_TEMPERATURE = 0.67


class _Assignment(NamedTuple):
    """The latent values of a batch's replies."""

    weights: Tensor
    """[sequences, latent values]: the mix of latent embeddings that the generator gets."""
    posterior: Tensor
    """[sequences, latent values]"""
    negative_entropy: Tensor | None = None
    """Of the posterior, summed over the sequences. None for clusters, which are certain."""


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


class Plato(UnifiedTransformer, PlatoOutline):
    def __init__(self, config: ModelConfig, heads: PlatoOptions, mask_id: int | None) -> None:
        super().__init__(config, heads, mask_id)
        self.latent = Latent(config)
        self.clusters = ReplyClusters(config) if heads.latent_assignment == "clusters" else None
        if heads.use_bow:
            self.bow_head = VocabularyHead(config)
        if heads.use_nsp:
            self.nsp_head = PairHead(config)

    @property
    def passes_per_row(self) -> int:
        """Once to generate, once to recognise the latent value or to judge the reply, and once with a wrong reply."""
        return 1 + (self.clusters is None or self.heads.use_nsp) + self.heads.use_nsp

    def forward(self, batch: Batch) -> dict[str, Term]:
        recognised = None
        if self.clusters is None or batch.wrong_pairs is not None:
            recognised = self._recognise(batch.sequences)
        latent = self._assign(batch, recognised)
        label_states, latent_states = self._generate(batch, latent.weights)
        terms = self.language_terms(label_states, batch)
        if self.heads.use_bow:
            terms["bow_loss"] = self._bag_of_words_term(latent_states, batch)
        if latent.negative_entropy is not None:
            entropy_weight = self.heads.entropy_loss_coef if self.heads.use_entropy else 0.0
            terms["entropy_loss"] = Term(latent.negative_entropy, "examples", entropy_weight)
        terms[LATENT_COUNTS] = Term(latent.posterior.detach().sum(axis=0), per="")
        if batch.wrong_pairs is not None and recognised is not None:
            terms |= self._selection_terms(recognised, self._recognise(batch.wrong_pairs))
        return terms

    def label_states(self, batch: Batch) -> Tensor:
        recognised = self._recognise(batch.sequences) if self.clusters is None else None
        return self._generate(batch, self._assign(batch, recognised).weights)[0]

    def embed(self, sequences: Sequences, latent_ids: Ints) -> Tensor:
        if len(latent_ids):
            return self._with_latent_tokens(sequences, self.latent.embed(self._one_hot(latent_ids)))
        if sequences.latent_ids is None:
            return super().embed(sequences, latent_ids)
        places = np.flatnonzero(sequences.latent_ids != NO_LATENT)
        latent = self.latent.embed(self._one_hot(sequences.latent_ids[places]))
        return self._with_latent_added(sequences, places, latent)

    def _one_hot(self, latent_ids: Ints) -> Tensor:
        return tensor(np.eye(self.num_latents, dtype=np.float32)[latent_ids])

    def _with_latent_tokens(self, sequences: Sequences, latent: Tensor) -> Tensor:
        embedded = self.transformer.embeddings(sequences)
        return paddle.concat([embedded, latent.astype(embedded.dtype)])

    def _with_latent_added(self, sequences: Sequences, places: Ints, latent: Tensor) -> Tensor:
        """`latent` is [places, emb_size]."""
        embedded = self.transformer.embeddings(sequences)
        rows = np.full(len(embedded), len(places))  # the other tokens get a row of zeros
        rows[places] = np.arange(len(places))
        padded = paddle.concat([latent, paddle.zeros([1, latent.shape[1]], latent.dtype)])
        return embedded + take(padded, rows).astype(embedded.dtype)

    def _recognise(self, sequences: Sequences) -> Tensor:
        """[sequences, hidden_size]: the state of a MASK before each sequence, which sees the reply too."""
        mask = self.transformer.embeddings.of_tokens(np.full(len(sequences), self.mask_id))
        layout = Layout.of(sequences, sequences.lengths, with_latent=True)
        return self.transformer.encode(
            self._with_latent_tokens(sequences, mask), sequences.pos_ids, layout, _latent_indices(sequences)
        )

    def _assign(self, batch: Batch, recognised: Tensor | None) -> _Assignment:
        if self.clusters is not None:
            clusters = self.clusters.assign(*_reply_tokens(batch), len(batch.sequences))
            given = self._with_some_random(clusters, batch.seeds) if self.training else clusters
            return _Assignment(self._one_hot(given), self._one_hot(clusters))
        logits = self.latent(recognised)
        log_posterior = logits - paddle.logsumexp(logits, axis=-1, keepdim=True)
        if self.training:  # without the noise, evaluation and scoring repeat exactly
            logits = logits + self._gumbel_noise(batch.seeds)
        posterior = log_posterior.exp()
        return _Assignment(F.softmax(logits / _GUMBEL_TEMPERATURE), posterior, (posterior * log_posterior).sum())

    def _generate(self, batch: Batch, latent_weights: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden states at the labels, and those of the tokens that hold the latent values."""
        latent = self.latent.embed(latent_weights)
        sequences, labels = batch.sequences, len(batch.label_places)
        if self.has_latent_token:
            places, embedded = _latent_indices(sequences), self._with_latent_tokens(sequences, latent)
        else:
            places = sequences.starts + sequences.context_lengths
            embedded = self._with_latent_added(sequences, places, latent)
        wanted = np.append(batch.label_places, places)
        hidden = self.transformer.encode(embedded, sequences.pos_ids, self.layout(sequences), wanted)
        return hidden[:labels], hidden[labels:]

    def _with_some_random(self, latent_ids: Ints, seeds: Sequence[int]) -> Ints:
        noisy = latent_ids.copy()
        for index, seed in enumerate(seeds):
            rng = random_stream(seed, "latent")
            if rng.random() < self.heads.latent_noise:
                noisy[index] = rng.integers(self.num_latents)
        return noisy

    def _gumbel_noise(self, seeds: Sequence[int]) -> Tensor:
        return tensor(
            np.array([random_stream(seed, "latent").gumbel(size=self.num_latents) for seed in seeds], np.float32)
        )

    def _bag_of_words_term(self, latent_states: Tensor, batch: Batch) -> Term:
        """The latent token alone predicts every token of the reply, with one softmax for each example."""
        logits = self.bow_head(latent_states, self.token_embeddings).astype("float32")
        token_ids, owners = _reply_tokens(batch)
        chosen = take(logits.flatten(), owners * self.config.vocab_size + token_ids)
        return Term((take(paddle.logsumexp(logits, axis=-1), owners) - chosen).sum(), "reply_labels", weight=1.0)

    def _selection_terms(self, right: Tensor, wrong: Tensor) -> dict[str, Term]:
        logits = self.nsp_head(paddle.concat([right, wrong]))
        classes = np.repeat([1, 0], len(right))
        return {
            "nsp_loss": Term(cross_entropies(logits, classes).sum() / 2, "examples", weight=1.0),
            "nsp_acc": Term(count_correct(logits, classes) / 2, "examples"),
        }


def _reply_tokens(batch: Batch) -> tuple[Ints, Ints]:
    """The ids of all the replies' tokens, and for each the index of its example."""
    return batch.label_ids[batch.label_is_reply], batch.sequences.owners[batch.label_places[batch.label_is_reply]]


def _latent_indices(sequences: Sequences) -> Ints:
    """The latent tokens come after all the others."""
    return len(sequences.token_ids) + np.arange(len(sequences))
