"""The selector's vectors, on either back end."""

from collections.abc import Sequence

from knover.backends.base import Backend, Pass
from knover.data.batch import Sequences
from knover.data.record import Record
from knover.retrieval.base import Vectors
from knover.tasks.kag.model import KnowledgeSelector


def selector_vectors(model: KnowledgeSelector, backend: Backend, records: Sequence[Record]) -> Vectors:
    sequences = Sequences.of(records)
    return backend.logits(Pass(sequences, model.layout(sequences), sequences.starts))
