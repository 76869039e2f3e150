"""A reward model (Bradley and Terry's loss): an NSPModel that scores each chosen reply above its rejected one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import paddle.nn.functional as F

from knover.data.batch import PairBatch
from knover.data.dataset import Example
from knover.data.stream import Augment
from knover.evaluation.rows import Row
from knover.models.base import Term
from knover.tasks.next_sentence.task import NextSentencePrediction
from knover.tasks.preference.examples import Pairing, chosen_then_rejected
from knover.tasks.preference.options import PreferenceOptions
from knover.tasks.totals import Totals


@dataclass(frozen=True, kw_only=True)
class RankedBatch(PairBatch):
    """Every pair's chosen reply, and then every pair's rejected one."""

    @property
    def counts(self) -> dict[str, int]:
        return super().counts | {"examples": len(self.sequences) // 2}


class RewardModeling(NextSentencePrediction):
    @cached_property
    def augment(self) -> Augment:
        return Pairing()

    def make_batch(self, examples: Sequence[Example], for_training: bool) -> RankedBatch:
        return RankedBatch(**vars(self.pair_batch(chosen_then_rejected(examples))))

    def loss(self, batch: Any) -> dict[str, Term]:
        terms = self.terms(batch)
        rewards = terms["log_odds"].addends  # [2 * pairs]. As a reranker, the model gives their sigmoid.
        assert rewards is not None
        del terms["nsp_loss"], terms["nsp_acc"]
        chosen, rejected = rewards.chunk(2)
        margins = chosen - rejected  # [pairs]
        terms["reward_loss"] = Term(-F.log_sigmoid(margins).sum(), "examples", weight=1.0)
        terms["pair_acc"] = Term((margins.detach() > 0).astype("float32").sum(), "examples", addends=margins.detach())
        if weight := self.options.of(PreferenceOptions).center_rewards_coefficient:
            terms["center_loss"] = Term((chosen + rejected).square().sum(), "examples", weight=weight)
        return terms

    def results_by_example(self, batch: Any, terms: Mapping[str, Term]) -> list[float]:
        margins = terms["pair_acc"].addends
        assert margins is not None
        results: list[float] = margins.numpy().tolist()
        return results

    def measure_rows(self, rows: Sequence[Row], examples: Sequence[Example], totals: Totals) -> None:
        rows_by_id = {row.data_id: row for row in rows}
        for data_id, margin in totals.results:
            rows_by_id[data_id].pair_margins.append(margin)
