"""Writing the next turn, or scoring a given one."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from knover.backends.scoring import label_scores
from knover.data.batch import Batch, Sequences, as_ints
from knover.data.dataset import DataSet, Example
from knover.data.negatives import draw_wrong_replies, with_wrong_reply
from knover.data.stream import Augment
from knover.decoding.engine import ReplyEngine
from knover.decoding.judge import SelfRanker
from knover.decoding.ranking import Candidate, best_first
from knover.evaluation.rows import Row
from knover.evaluation.statistics import perplexity
from knover.models.outlines import LATENT_COUNTS
from knover.runtime.tensors import tensor, to_floats
from knover.tasks.base import Task
from knover.tasks.generation.latent_use import collapse_warnings, latents_in_use
from knover.tasks.generation.options import GenerationOptions
from knover.tasks.totals import Totals

if TYPE_CHECKING:
    from knover.models.base import Term
    from knover.models.unified_transformer import UnifiedTransformer  # noqa: F401  (named in a string)


class DialogGeneration(Task["UnifiedTransformer", Batch]):
    @cached_property
    def engine(self) -> ReplyEngine:
        options = self.options
        is_chat = options.job.continues_conversations
        return ReplyEngine(
            self.model,
            self.backend,
            self.new_builder,
            options.decoding,
            options.ranking,
            self.reranker,
            is_chat,
            self.self_ranker,
            self.retriever,
        )

    @property
    def self_ranker(self) -> SelfRanker | None:
        """What gives each candidate its ranking_score, if the model has a head for that."""
        return None

    @property
    def augment(self) -> Augment | None:
        return self._with_wrong_replies if self.model.needs_wrong_pairs else None

    def _with_wrong_replies(self, pool: list[Example], rng: np.random.Generator) -> list[Example]:
        draw_wrong_replies(pool, self.tokenizer.eos_id, rng)
        return pool

    def make_batch(self, examples: Sequence[Example], for_training: bool) -> Batch:
        return self.language_batch(examples, for_training)

    def language_batch(self, examples: Sequence[Example], for_training: bool) -> Batch:
        """The batch of the ordinary loss. A task with another batch type still scores single replies with this."""
        records = [example.record for example in examples]
        is_packed = self.options.batches.sample_packing
        sequences = Sequences.of(records, drop_last=True, is_packed=is_packed)
        next_ids = as_ints(token for record in records for token in record.token_ids[1:])
        is_reply = np.arange(len(next_ids)) >= (sequences.starts + sequences.context_lengths)[sequences.owners]
        is_learnt = is_reply.copy()
        if for_training:
            step, bos_id = self.options.step, self.tokenizer.bos_id
            for record, start in zip(records, sequences.starts, strict=True):
                places = as_ints(record.learnt_places(step.train_on_inputs, not step.last_turn_only, bos_id))
                is_learnt[start + places - 1] = True  # each token is predicted at the place before it
        positions = self.model.config.max_position_embeddings
        wrong = [with_wrong_reply(item, positions) for item in examples if item.wrong_reply_ids]
        return Batch(
            sequences,
            label_places=np.flatnonzero(is_learnt),
            label_ids=next_ids[is_learnt],
            label_is_reply=is_reply[is_learnt],
            seeds=[example.seed for example in examples],
            wrong_pairs=Sequences.of(wrong, drop_last=True, is_packed=is_packed) if wrong else None,
        )

    def terms(self, batch: Batch) -> dict[str, Term]:
        from knover.models.base import Term

        is_training = self.backend.is_paddle and self.model.training
        is_plain = self.options.model.model == "UnifiedTransformer" and not self.model.config.type_vocab_size
        if is_plain and self.tokenizer.record_style == "chat" and not is_training:
            batch = batch.with_prefixes_merged()  # a dialogue's rows are prefixes of its last one
        if self.backend.is_paddle:
            return super().terms(batch)
        losses, is_likeliest = label_scores(self.model, self.backend, batch)
        return {
            "lm_loss": Term(tensor(losses).sum(), "labels", weight=1.0, addends=tensor(losses)),
            "acc": Term(tensor(is_likeliest).sum(), "labels"),
        }

    def metrics(self, totals: Totals) -> dict[str, float]:
        metrics = {}
        for name, mean in totals.means().items():
            metrics[name] = mean
            if name == "lm_loss":
                metrics["ppl"] = perplexity(mean)
        if LATENT_COUNTS in totals.sums:
            metrics["latents_in_use"] = latents_in_use(totals)
        return metrics

    def begin_training(self, data: DataSet) -> None:
        from knover.models.plato import Plato
        from knover.tasks.generation.clustering import fit_clusters

        clusters = self.model.clusters if isinstance(self.model, Plato) else None
        if clusters is not None and not clusters.is_fitted:
            fit_clusters(clusters, self.model, data, self.ranks, self.options.run.random_seed)

    def training_warnings(self, totals: Totals) -> list[str]:
        return collapse_warnings(totals, self.model.num_latents) if LATENT_COUNTS in totals.sums else []

    def results_by_example(self, batch: Batch, terms: Mapping[str, Term]) -> list[float] | None:
        """Each reply's negative log-likelihood, or None if a plugin's model does not give its tokens' losses."""
        token_losses = terms["lm_loss"].addends if "lm_loss" in terms else None
        return None if token_losses is None else batch.by_example(to_floats(token_losses))

    def measure_rows(self, rows: Sequence[Row], examples: Sequence[Example], totals: Totals) -> None:
        from knover.tasks.generation.probes import measure_rows  # it imports this module

        measure_rows(self, rows, examples, dict(totals.results))

    def measure_good_rows(self, rows: Sequence[Row], examples: Sequence[Example], losses: Mapping[int, float]) -> None:
        """For tasks whose data also has bad replies: give the usual generation metrics to the good ones only.

        `losses` has the negative log-likelihood of each good reply, by its row's data_id.
        """
        from knover.tasks.generation.probes import measure_rows  # it imports this module

        measure_rows(self, [row for row in rows if row.data_id in losses], examples, losses)

    def score(self, example: Example) -> float:
        return -self.marginal_losses([example])[0]

    def reply_losses(self, examples: Sequence[Example], latent_id: int | None = None) -> list[float]:
        """Each reply's negative log-likelihood. Without a `latent_id`, Plato infers one from the reply."""
        batch = self.language_batch(examples, for_training=False)
        if self.backend.is_paddle and latent_id is None:
            import paddle

            with paddle.no_grad(), self.precision.autocast():
                return batch.by_example(to_floats(self.model.label_losses(batch)))
        return batch.by_example(label_scores(self.model, self.backend, batch, latent_id or 0)[0])

    def marginal_losses(self, examples: Sequence[Example]) -> list[float]:
        """Each reply's negative log-likelihood, with every latent value equally likely, as in decoding."""
        latents = range(self.model.num_latents) if self.model.has_latent else [None]
        losses = np.array([self.reply_losses(examples, latent) for latent in latents])
        marginal: list[float] = (np.log(len(losses)) - np.logaddexp.reduce(-losses, axis=0)).tolist()
        return marginal

    def predict(self, examples: Sequence[Example]) -> list[dict[str, Any]]:
        return self._generate(examples) if self.options.of(GenerationOptions).do_generation else self._score(examples)

    def _generate(self, examples: Sequence[Example]) -> list[dict[str, Any]]:
        if "candidates" not in self.options.files.output_name:
            return [_fields_of(winner) for winner in self.engine.winners(examples)]
        return [
            _fields_of(ranked[0]) | {"candidates": [item.to_json() for item in ranked]}
            for ranked in map(best_first, self.engine.candidates(examples))
        ]

    def prompt(self, example: Example) -> Example:
        if not self.options.of(GenerationOptions).do_generation:
            return example
        prompt = example.record.as_prompt(self.options.of(GenerationOptions).tgt_as_prefix, self.tokenizer.eos_id)
        return dataclasses.replace(example, record=prompt)

    def _score(self, examples: Sequence[Example]) -> list[dict[str, Any]]:
        counts = [len(example.record.reply_ids) for example in examples]
        return [
            {"lm_loss": loss, "ppl": perplexity(loss / count), "tokens_num": count}
            for loss, count in zip(self.reply_losses(examples), counts, strict=True)
        ]


def _fields_of(winner: Candidate) -> dict[str, Any]:
    details = winner.to_json()
    return {
        "response": winner.text,
        "score": winner.score,
        "reasoning": winner.reasoning,
        "tool_calls": details.get("tool_calls", []),
        "logprobs": details.get("logprobs", []),
    }
