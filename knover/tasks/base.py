"""What every task provides."""

import dataclasses
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

import paddle

from knover.backends.base import Backend
from knover.config.options import Options
from knover.data.batch import Batch
from knover.data.batching import chunks
from knover.data.dataset import DataSet, Example
from knover.data.record import Record
from knover.data.stream import Augment, BatchStream
from knover.data.tokenizers.base import Tokenizer
from knover.decoding.reranker import Reranker
from knover.models.base import DialogueModel, Term
from knover.runtime.precision import Precision
from knover.runtime.ranks import Ranks
from knover.runtime.tensors import to_floats
from knover.tasks.totals import Totals

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=DialogueModel)


class Task(ABC, Generic[Model]):
    def __init__(
        self,
        model: Model,
        backend: Backend,
        tokenizer: Tokenizer,
        options: Options,
        precision: Precision,
        ranks: Ranks,
        reranker: Reranker | None = None,
    ) -> None:
        """Unless `backend` is Paddle, the model has no weights, and only says how its input is laid out."""
        self.model = model
        self.backend = backend
        self.tokenizer = tokenizer
        self.options = options
        self.precision = precision
        self.ranks = ranks
        self.reranker = reranker
        self._has_shown_a_batch = False

    @property
    @abstractmethod
    def augment(self) -> Augment | None:
        """What to do with each pool of examples before they are learnt from or evaluated."""

    @abstractmethod
    def make_batch(self, examples: Sequence[Example], for_training: bool) -> Batch: ...

    @abstractmethod
    def predict(self, examples: Sequence[Example]) -> list[dict[str, Any]]:
        """The output fields of each example."""

    def prompt(self, example: Example) -> Example:
        """The part of an example that `predict` is given."""
        return example

    def with_wrong_reply(self, example: Example) -> Record:
        """Cut to the position table: in numerical data, no budget promises that it fits after another context."""
        record = example.record
        room = self.model.config.max_position_embeddings - record.pos_ids[record.reply_start] - 1
        return record.with_reply((example.wrong_reply_ids or [])[:room])

    def stream(self, data: DataSet, shuffled: bool) -> BatchStream:
        options = self.options.batches
        if options.sample_packing and not options.in_tokens:
            tokens = options.batch_size * self.options.records.total_budget
            options = dataclasses.replace(options, in_tokens=True, batch_size=tokens)
        return BatchStream(data, options, self.options.run.random_seed, self.augment, shuffled)

    def batch(self, examples: Sequence[Example], for_training: bool) -> Batch:
        if not self._has_shown_a_batch:
            self._has_shown_a_batch = True
            for example in examples:
                logger.debug(
                    f"Example {example.data_id}: {' '.join(self.tokenizer.pieces_of(example.record.token_ids))}"
                )
        return self.make_batch(examples, for_training)

    def evaluate(self, groups: Iterable[Sequence[Example]], totals: Totals) -> None:
        """Ranks share the batches. Their sums are added in the order of one process, and all get the result."""
        self.model.eval()
        with paddle.no_grad(), self.precision.autocast():
            for at_once in chunks(groups, self.ranks.degrees.data):
                examples = self.ranks.scatter(at_once)[0][0]
                batch = self.batch(examples, for_training=False)
                own, terms = Totals(), self.terms(batch)
                own.add(terms, batch.counts)
                if "lm_loss" in terms and (addends := terms["lm_loss"].addends) is not None:
                    losses = batch.by_example(to_floats(addends))
                    own.row_losses = {item.data_id: loss for item, loss in zip(examples, losses, strict=True)}
                for part in self.ranks.gather_data(own)[: len(at_once)]:
                    totals.merge(part)

    def terms(self, batch: Batch) -> dict[str, Term]:
        terms: dict[str, Term] = self.model(batch)
        return terms
