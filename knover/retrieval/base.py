"""What a search needs of a model that turns texts into vectors."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from knover.common.steps import Steps

Vectors = NDArray[np.float32]
"""[texts, embedding size]"""

TextKind = Literal["query", "passage", "text"]
"""An encoder may put a different prompt in front of each kind."""


class Embedded(NamedTuple):
    vectors: Vectors
    num_tokens: int
    """Of all the texts, as the model read them."""
    cut: list[int]
    """The indices of the texts that were longer than the encoder reads."""


class Encoder(Protocol):
    @property
    def fingerprint(self) -> str:
        """A cache key: it differs wherever the vectors of passages could."""

    @property
    def uses_cosine(self) -> bool:
        """Whether two vectors are compared by their cosine. Otherwise it is their dot product, on an unknown scale."""

    @property
    def reads_conversations(self) -> bool:
        """Whether it was trained on whole conversations. Otherwise a search gives it one turn at a time."""

    @property
    def max_tokens(self) -> int:
        """How much of a text it reads."""

    def embed(self, texts: Sequence[str], kind: TextKind = "text") -> Vectors: ...

    def embed_in_steps(self, texts: Sequence[str], kind: TextKind = "text", step_tokens: int = 0) -> Steps[Embedded]:
        """For the server: each step is a forward pass of about `step_tokens`."""

    def embed_conversations(self, conversations: Sequence[Sequence[str]]) -> Vectors:
        """A query vector for each list of turns. Called only if `reads_conversations`."""


def unit_vectors(vectors: Vectors) -> Vectors:
    """Each row at length 1, so that a dot product is a cosine."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, 1e-12), np.float32)
