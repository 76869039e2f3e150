"""Direct preference optimisation (Rafailov and others, 2023): make each chosen reply likelier than its rejected one."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import paddle.nn.functional as F
from paddle import Tensor

from knover.data.dataset import Example
from knover.data.stream import Augment
from knover.evaluation.rows import Row
from knover.models.base import Term
from knover.runtime.tensors import tensor
from knover.tasks.preference.base import PreferenceTask, RatedBatch, Scored
from knover.tasks.preference.examples import Pairing, chosen_then_rejected
from knover.tasks.totals import Totals


class DPO(PreferenceTask):
    @cached_property
    def augment(self) -> Augment:
        return Pairing()

    def make_batch(self, examples: Sequence[Example], for_training: bool) -> RatedBatch:
        return self.rated_batch(chosen_then_rejected(examples), num_examples=len(examples))

    def loss(self, batch: Any) -> dict[str, Term]:
        log_probs, log_ratios = self.log_probs_and_ratios(batch)  # [2 * pairs] each
        return {
            "dpo_loss": Term(self._pair_losses(batch, log_ratios).sum(), "examples", weight=1.0),
            "reward_acc": Term(_count_positive(_margins(log_ratios)), "examples"),
            "pair_acc": Term(_count_positive(_margins(log_probs)), "examples"),
            **self.shared_terms(batch, log_probs, log_ratios),
        }

    def _pair_losses(self, batch: RatedBatch, log_ratios: Tensor) -> Tensor:
        """[pairs]"""
        beta, loss_type = self.settings.preference_beta, self.settings.dpo_loss_type
        if loss_type == "ipo":
            per_token = log_ratios / tensor(batch.reply_lengths.astype(np.float32))
            return (_margins(per_token) - 1 / (2 * beta)) ** 2
        if loss_type == "hinge":
            return F.relu(1 - beta * _margins(log_ratios))
        return -F.log_sigmoid(beta * _margins(log_ratios))

    def results_by_example(self, batch: Any, terms: Mapping[str, Term]) -> list[Any]:
        """Each pair's chosen and rejected reply."""
        replies = self.scored_replies(batch, terms)
        return list(zip(replies[: batch.num_examples], replies[batch.num_examples :], strict=True))

    def measure_rows(self, rows: Sequence[Row], examples: Sequence[Example], totals: Totals) -> None:
        rows_by_id, losses = {row.data_id: row for row in rows}, {}
        pairs: list[tuple[int, tuple[Scored, Scored]]] = totals.results
        for data_id, (chosen, rejected) in pairs:
            losses[data_id] = -chosen.log_prob
            rows_by_id[data_id].pair_margins.append(chosen.log_prob - rejected.log_prob)
            if self.settings.reference_params:
                rows_by_id[data_id].reward_margins.append(chosen.log_ratio - rejected.log_ratio)
        self.measure_good_rows(rows, examples, losses)


def _margins(values: Tensor) -> Tensor:
    """[2 * pairs] -> [pairs]: the chosen reply's value less the rejected one's."""
    chosen, rejected = values.chunk(2)
    return chosen - rejected


def _count_positive(margins: Tensor) -> Tensor:
    return (margins.detach() > 0).astype("float32").sum()
