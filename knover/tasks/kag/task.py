"""PlatoKAG's tasks: replies from knowledge, with or without the selector, and the selector's vectors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from knover.data.dataset import Example
from knover.data.dialogue import ROLE_MARK
from knover.tasks.base import Task
from knover.tasks.generation.task import DialogGeneration
from knover.tasks.kag.encoder import Selector, SelectorEncoder, load_selector, selector_vectors
from knover.tasks.kag.options import JointOptions, TopicOptions
from knover.tasks.kag.records import JointRecord, KagBuilder
from knover.tasks.kag.weights import SELECTOR_TOKEN_TABLE
from knover.tasks.totals import Totals

if TYPE_CHECKING:
    from knover.models.base import Term
    from knover.tasks.kag.model import KnowledgeSelector, PlatoKAG  # noqa: F401  (named in a string)


class KnowledgeAugmentedGeneration(DialogGeneration):
    """Without do_kag_training, this is DialogGeneration on records that may have a topic."""

    model: PlatoKAG

    @property
    def _is_joint(self) -> bool:
        return self.options.of(JointOptions).do_kag_training

    @cached_property
    def own_encoder(self) -> SelectorEncoder | None:
        checkpoint, backend = self.checkpoint, self.options.backend.backend
        if checkpoint is None or SELECTOR_TOKEN_TABLE not in checkpoint.shapes:
            return None
        return _encoder(self, lambda: load_selector(checkpoint, self.model.config, backend))

    def make_batch(self, examples: Sequence[Example], for_training: bool) -> Any:
        if not self._is_joint:
            return super().make_batch(examples, for_training)
        from knover.tasks.kag.model import JointBatch

        rows = [example.record for example in examples if isinstance(example.record, JointRecord)]
        return JointBatch.of(rows, self.options.records, self.options.of(JointOptions).select_top_k)

    def terms(self, batch: Any) -> dict[str, Term]:
        return self.model.joint_terms(batch) if self._is_joint else super().terms(batch)

    def metrics(self, totals: Totals) -> dict[str, float]:
        metrics = super().metrics(totals)
        metrics.pop("marginal_loss", None)  # it is the whole of `loss`
        return metrics

    def results_by_example(self, batch: Any, terms: Mapping[str, Term]) -> list[float] | None:
        return None if self._is_joint else super().results_by_example(batch, terms)

    def _score(self, examples: Sequence[Example]) -> list[dict[str, Any]]:
        predictions = super()._score(examples)
        for fields, example in zip(predictions, examples, strict=True):
            assert example.dialogue and example.dialogue.reply
            fields["token_lm_loss"] = fields["lm_loss"] / fields["tokens_num"]
            fields["gt_response"] = example.dialogue.reply.content.partition(ROLE_MARK)[0]
        return predictions


class DenseEmbedding(Task["KnowledgeSelector", Any]):
    @cached_property
    def own_encoder(self) -> SelectorEncoder | None:
        return _encoder(self, lambda: (self.model, self.backend))

    def make_batch(self, examples: Sequence[Example], for_training: bool) -> Any:
        raise NotImplementedError("DenseEmbedding has no loss, and its spec refuses the jobs that need one.")

    def predict(self, examples: Sequence[Example]) -> list[dict[str, Any]]:
        vectors = selector_vectors(self.model, self.backend, [example.record for example in examples])
        return [{"emb": vector} for vector in vectors.tolist()]


def _encoder(task: Task[Any, Any], load: Callable[[], Selector]) -> SelectorEncoder | None:
    """None without a budget for knowledge, in which the selector reads a passage."""
    if not (task.checkpoint and task.options.records.max_knowledge_len):
        return None
    builder = KagBuilder(task.tokenizer, task.options.records, task.options.of(TopicOptions))
    return SelectorEncoder(load, task.model.config, builder, task.checkpoint)
