"""What every task provides. The trainer and the jobs know a task by these methods alone.

A task's module imports Paddle only inside the methods that compute a loss, so that a job on ONNX Runtime goes without.
"""

from __future__ import annotations

import dataclasses
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from knover.backends.base import Backend
from knover.checkpoint.base import Checkpoint
from knover.common.progress import progress_bar
from knover.config.data_options import BatchOptions
from knover.config.degrees import Degrees
from knover.config.options import Options
from knover.data.batch import Sequences
from knover.data.batching import batches, chunks
from knover.data.builders.base import RecordBuilder
from knover.data.dataset import DataSet, Example
from knover.data.sharing import Sharing
from knover.data.stream import Augment, BatchStream
from knover.data.tokenizers.base import Tokenizer
from knover.decoding.reranker import Reranker
from knover.evaluation.rows import Row
from knover.retrieval.base import Encoder
from knover.retrieval.retriever import Retriever
from knover.runtime.precision import Precision
from knover.runtime.ranks import Ranks
from knover.tasks.table import task_spec
from knover.tasks.totals import Totals

if TYPE_CHECKING:
    from knover.models.base import DialogueModel, Term

logger = logging.getLogger(__name__)


class TaskBatch(Protocol):
    """All that the trainer needs of a task's batch."""

    @property
    def sequences(self) -> Sequences: ...

    @property
    def counts(self) -> Mapping[str, int]:
        """What the terms are divided by. It has `examples`, and is known before the forward pass."""


Model = TypeVar("Model", bound="DialogueModel")
BatchType = TypeVar("BatchType", bound=TaskBatch)
Result = TypeVar("Result")


class Task(ABC, Generic[Model, BatchType]):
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
        """Unless `backend` is Paddle, `model` is only its outline, which says how its input is laid out."""
        self.model = model
        self.backend = backend
        self.tokenizer = tokenizer
        self.options = options
        self.precision = precision
        self.ranks = ranks
        self.reranker = reranker
        self.reference: Task[Any, Any] | None = None
        """A frozen second model, if the task's spec asks for one."""
        self.checkpoint: Checkpoint | None = None
        """Where the weights were loaded from."""
        self.encoder: Encoder | None = None
        """What embeds texts in this job: embedding_model, the default for its documents, or `own_encoder`."""
        self.retriever: Retriever | None = None
        self._has_shown_a_batch = False

    # What a task implements.

    @abstractmethod
    def make_batch(self, examples: Sequence[Example], for_training: bool) -> BatchType: ...

    @abstractmethod
    def predict(self, examples: Sequence[Example]) -> list[dict[str, Any]]:
        """The output fields of each example, for inference."""

    def loss(self, batch: BatchType) -> dict[str, Term]:
        """The terms of the loss and of the metrics. Training, validation and evaluation all call this."""
        return self.terms(batch)

    def begin_training(self, data: DataSet) -> None:
        """Called on every rank before the optimiser is made, also when a run resumes."""

    def training_warnings(self, totals: Totals) -> list[str]:
        """What is going wrong, judged by the sums over many recent steps."""
        return []

    def begin_step(self, batches: Sequence[BatchType], num_real: int) -> None:
        """Called before a training step's first `loss`, with this rank's batches, for a loss that depends on all.

        The batches after the first `num_real` are padding. They count for nothing, but all ranks must run as many.
        """

    def terms(self, batch: BatchType) -> dict[str, Term]:
        """The model's own terms, which `loss` starts from."""
        terms: dict[str, Term] = self.model(batch)
        return terms

    def metrics(self, totals: Totals) -> dict[str, float]:
        """The figures of a step or of a whole data set, from the sums of its terms."""
        return totals.means()

    @property
    def augment(self) -> Augment | None:
        """What to do with each pool of examples before they are learnt from or evaluated, such as adding negatives."""
        return None

    @property
    def own_encoder(self) -> Encoder | None:
        """For a model that can embed texts itself."""
        return None

    def prompt(self, example: Example) -> Example:
        """The part of an example that `predict` is given."""
        return example

    def score(self, example: Example) -> float:
        """How good the example's reply is, for `Chatbot.score`."""
        return float(self.predict([example])[0]["score"])

    def results_by_example(self, batch: BatchType, terms: Mapping[str, Term]) -> Sequence[Any] | None:
        """Whatever `measure_rows` will need to know about each example of an evaluated batch."""
        return None

    def measure_rows(self, rows: Sequence[Row], examples: Sequence[Example], totals: Totals) -> None:
        """Fill in the rows of an evaluation. `examples` has the whole file, so `row.data_id` is an index into it."""

    # What the jobs call.

    def new_builder(self) -> RecordBuilder:
        return task_spec(self.options).builder_factory(self.options)(self.tokenizer, self.options.records)

    @property
    def batch_options(self) -> BatchOptions:
        options = self.options.batches
        if options.sample_packing and not options.in_tokens:
            tokens = options.batch_size * self.options.records.total_budget
            options = dataclasses.replace(options, in_tokens=True, batch_size=tokens)
        return options

    def stream(self, data: DataSet, shuffled: bool) -> BatchStream:
        """Every rank must read it, equally far and in its main thread: the ranks divide the tokenizing."""
        degrees, sharing = self.ranks.degrees, None
        # A search of the documents may run a model that is itself divided, and then needs every rank for every row.
        searches_together = data.ground and degrees != Degrees(degrees.dp, degrees.sharding)
        if degrees.ranks > 1 and not searches_together:
            sharing = Sharing(self.ranks.index, degrees.ranks, self.ranks.gather)
        return BatchStream(data, self.batch_options, self.options.run.random_seed, self.augment, shuffled, sharing)

    def batch(self, examples: Sequence[Example], for_training: bool) -> BatchType:
        if not self._has_shown_a_batch:
            self._has_shown_a_batch = True
            for example in examples:
                pieces = self.tokenizer.pieces_of(example.record.token_ids)
                logger.debug(f"Example {example.data_id}: {' '.join(pieces)}")
        return self.make_batch(examples, for_training)

    def evaluate(self, groups: Iterable[Sequence[Example]], totals: Totals) -> None:
        """Add each batch to `totals`. The ranks divide the batches, and add the sums in the order of one process."""
        import paddle

        if self.backend.is_paddle:
            self.model.eval()
        with paddle.no_grad(), self.precision.autocast():
            for one_for_each_rank in chunks(groups, self.ranks.degrees.data):
                (examples,), _ = self.ranks.scatter(one_for_each_rank)
                batch = self.batch(examples, for_training=False)
                terms = self.loss(batch)
                own = Totals()
                own.add(terms, batch.counts)
                results = self.results_by_example(batch, terms)
                if results is not None:
                    own.results = list(zip((example.data_id for example in examples), results, strict=True))
                for part in self.ranks.gather_data(own)[: len(one_for_each_rank)]:
                    totals.merge(part)

    def map_in_batches(
        self, label: str, examples: Sequence[Example], work: Callable[[Sequence[Example]], Sequence[Result]]
    ) -> list[Result]:
        """The result of `work` for each example. It runs on batches of similar length, which the ranks divide."""

        def length(index: int) -> int:
            return len(examples[index].record)

        groups = list(batches(sorted(range(len(examples)), key=length), self.options.batches, length))
        with progress_bar(label, total=len(examples), unit="row") as bar:

            def run(group: list[int]) -> Sequence[Result]:
                bar.update(len(group))
                return work([examples[index] for index in group])

            results_by_group = self.ranks.map(groups, run)
        by_index: dict[int, Result] = {}
        for group, results in zip(groups, results_by_group, strict=True):
            by_index.update(zip(group, results, strict=True))
        return [by_index[index] for index in range(len(examples))]
