"""Kahneman-Tversky optimisation (Ethayarajh and others, 2024): learn from single replies with thumbs up or down.

A good reply should gain more log-probability over the reference than an unrelated reply does, and a bad reply less.
What unrelated replies gain, an estimate of the KL divergence, is measured by giving each context another row's reply.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from numpy.typing import NDArray
from paddle import Tensor

from knover.data.dataset import Example
from knover.data.negatives import draw_wrong_replies, with_wrong_reply
from knover.data.stream import Augment
from knover.evaluation.rows import Row
from knover.models.base import Term
from knover.runtime.tensors import tensor
from knover.tasks.preference.base import PreferenceTask, RatedBatch, Scored
from knover.tasks.preference.examples import as_thumbs
from knover.tasks.totals import Totals


@dataclass(frozen=True, kw_only=True)
class ThumbsBatch(RatedBatch):
    mismatched: RatedBatch
    """The same contexts, each with another row's reply."""


class KTO(PreferenceTask):
    _step_kl = 0.0
    """The KL estimate over all the batches of the current training step, on all ranks."""

    @property
    def augment(self) -> Augment:
        return self._with_mismatched_replies

    def _with_mismatched_replies(self, pool: list[Example], rng: np.random.Generator) -> list[Example]:
        examples = as_thumbs(pool)
        if examples:
            draw_wrong_replies(examples, self.tokenizer.eos_id, rng)
        return examples

    def make_batch(self, examples: Sequence[Example], for_training: bool) -> ThumbsBatch:
        positions = self.model.config.max_position_embeddings
        rated = [dataclasses.replace(example, wrong_reply_ids=None) for example in examples]
        mismatched = [Example(example.data_id, with_wrong_reply(example, positions)) for example in examples]
        return ThumbsBatch(
            **vars(self.rated_batch(rated, len(examples))), mismatched=self.rated_batch(mismatched, len(examples))
        )

    def begin_step(self, batches: Sequence[Any], num_real: int) -> None:
        """One estimate serves the whole step, so the result does not depend on how the step is divided into batches."""
        self.model.eval()
        with self.precision.autocast():
            sums = [(float(self._kl_sum(batch)), batch.num_examples) for batch in batches]
        by_batch = sorted(item for of_rank in self.ranks.gather_data(sums[:num_real]) for item in of_rank)
        self._step_kl = sum(total for total, _ in by_batch) / sum(count for _, count in by_batch)

    def _kl_sum(self, batch: ThumbsBatch) -> Tensor:
        with paddle.no_grad():
            return self.log_probs_and_ratios(batch.mismatched)[1].sum()

    def loss(self, batch: Any) -> dict[str, Term]:
        if self.model.training:
            kl_sum = paddle.to_tensor(self._step_kl * batch.num_examples)
        else:
            kl_sum = self._kl_sum(batch)
        log_probs, log_ratios = self.log_probs_and_ratios(batch)  # [examples] each
        losses = self._losses(log_ratios, batch.is_good, float(kl_sum) / batch.num_examples)
        return {
            "kto_loss": Term(losses.sum(), "examples", weight=1.0),
            "kl": Term(kl_sum, "examples"),
            **self.shared_terms(batch, log_probs, log_ratios),
        }

    def _losses(self, log_ratios: Tensor, is_good: NDArray[np.bool_], kl: float) -> Tensor:
        """[examples]. A divergence cannot be negative, though its estimate can."""
        settings = self.settings
        signs = tensor(np.where(is_good, 1, -1).astype(np.float32))
        weights = np.where(is_good, settings.kto_desirable_weight, settings.kto_undesirable_weight)
        values = F.sigmoid(settings.preference_beta * signs * (log_ratios - max(kl, 0.0)))
        return tensor(weights.astype(np.float32)) * (1 - values)

    def results_by_example(self, batch: Any, terms: Mapping[str, Term]) -> list[Any]:
        return self.scored_replies(batch, terms)

    def metrics(self, totals: Totals) -> dict[str, float]:
        metrics = super().metrics(totals)
        replies: list[Scored] = [reply for _, reply in totals.results]
        if replies:  # an evaluation: its batches each used their own KL estimate, and now the whole file's is known
            log_ratios = tensor(np.array([reply.log_ratio for reply in replies], np.float32))
            is_good = np.array([reply.is_good for reply in replies])
            kto_loss = float(self._losses(log_ratios, is_good, metrics["kl"]).mean())
            metrics["loss"] += kto_loss - metrics["kto_loss"]
            metrics["kto_loss"] = kto_loss
        return metrics

    def measure_rows(self, rows: Sequence[Row], examples: Sequence[Example], totals: Totals) -> None:
        rows_by_id, losses = {row.data_id: row for row in rows}, {}
        replies: list[tuple[int, Scored]] = totals.results
        kl = max(totals.means()["kl"], 0.0)
        for data_id, reply in replies:
            if reply.is_good:
                losses[data_id] = -reply.log_prob
            if self.settings.reference_params:
                gain = reply.log_ratio - kl
                rows_by_id[data_id].reward_margins.append(gain if reply.is_good else -gain)
        self.measure_good_rows(rows, examples, losses)
