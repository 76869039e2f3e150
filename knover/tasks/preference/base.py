"""What DPO and KTO share: each reply's log-probability under the model and under its reference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from knover.data.batch import Batch, Ints
from knover.data.dataset import Example
from knover.models.base import Term
from knover.models.lora import adapters_off
from knover.runtime.tensors import tensor
from knover.tasks.generation.task import DialogGeneration
from knover.tasks.preference.options import PreferenceOptions


@dataclass(frozen=True, kw_only=True)
class RatedBatch(Batch):
    """Good and bad replies. Only the replies' own tokens are labels."""

    is_good: NDArray[np.bool_]
    """[sequences]"""
    num_examples: int
    """A pair is one example of two sequences."""

    @property
    def reply_lengths(self) -> Ints:
        """[sequences]"""
        return np.bincount(self.sequences.owners[self.label_places], minlength=len(self.sequences))

    @property
    def counts(self) -> dict[str, int]:
        """`labels` has the good replies' tokens only, because lm_loss is of those."""
        return {
            "examples": self.num_examples,
            "labels": int(self.reply_lengths[self.is_good].sum()),
            "good": int(self.is_good.sum()),
            "bad": int((~self.is_good).sum()),
        }


class Scored(NamedTuple):
    """One evaluated reply: its rating, and its log-probability under the model."""

    is_good: bool
    log_prob: float
    log_ratio: float
    """The log-probability under the model minus that under the reference model."""


class PreferenceTask(DialogGeneration):
    @cached_property
    def settings(self) -> PreferenceOptions:
        return self.options.of(PreferenceOptions)

    def rated_batch(self, replies: Sequence[Example], num_examples: int) -> RatedBatch:
        plain = self.language_batch(replies, for_training=False)  # earlier turns are not rated
        is_good = np.array([reply.label != 0 for reply in replies])
        return RatedBatch(**vars(plain), is_good=is_good, num_examples=num_examples)

    def log_probs_and_ratios(self, batch: RatedBatch) -> tuple[Tensor, Tensor]:
        """Each reply's log-probability, and that less the reference's. Both are [sequences]."""
        reference_log_probs = self._reference_log_probs(batch)  # first, so that its activations are freed in time
        log_probs = _reply_log_probs(self, batch)
        if reference_log_probs is None:
            reference_log_probs = log_probs.detach()
        return log_probs, log_probs - reference_log_probs

    def _reference_log_probs(self, batch: RatedBatch) -> Tensor | None:
        """None if the model is its own reference, as when one is evaluated that has had no preference training."""
        if not self.settings.reference_params:
            return None
        with paddle.no_grad():
            if self.reference:
                return _reply_log_probs(self.reference, batch)
            with adapters_off(self.model):
                return _reply_log_probs(self, batch)

    def shared_terms(self, batch: RatedBatch, log_probs: Tensor, log_ratios: Tensor) -> dict[str, Term]:
        """The loss of the good replies, and the implicit rewards of the good and of the bad ones."""
        is_good = tensor(batch.is_good.astype(np.float32))
        rewards = self.settings.preference_beta * log_ratios.detach()
        scores = paddle.stack([log_probs.detach(), log_ratios.detach()], axis=1)  # [sequences, 2]
        terms = {"scores": Term(scores.sum(0), per="", addends=scores)}
        if batch.is_good.any():
            terms["lm_loss"] = Term(-(log_probs * is_good).sum(), "labels", weight=self.settings.sft_weight)
            terms["chosen_reward"] = Term((rewards * is_good).sum(), "good")
        if not batch.is_good.all():
            terms["rejected_reward"] = Term((rewards * (1 - is_good)).sum(), "bad")
        return terms

    def scored_replies(self, batch: RatedBatch, terms: Mapping[str, Term]) -> list[Scored]:
        scores = terms["scores"].addends
        assert scores is not None
        return [Scored(*row) for row in zip(batch.is_good.tolist(), *scores.numpy().T.tolist(), strict=True)]


def _reply_log_probs(task: Any, batch: RatedBatch) -> Tensor:
    """[sequences]"""
    token_losses = DialogGeneration.terms(task, batch)["lm_loss"].addends  # [labels]
    assert token_losses is not None, "lm_loss must come with each token's loss as its addends"
    by_reply = paddle.split(token_losses.astype("float32"), batch.reply_lengths.tolist())
    return -paddle.stack([losses.sum() for losses in by_reply])
