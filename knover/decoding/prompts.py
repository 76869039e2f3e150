"""The first step of decoding: encode each prompt, once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from knover.backends.base import Backend, Cache, Cells, Pass
from knover.config.data_options import BatchOptions
from knover.data.batch import Ints, Sequences, as_ints
from knover.data.batching import batches
from knover.data.record import Record
from knover.models.unified_transformer import UnifiedTransformer
from knover.runtime.tensors import Floats


class Encoded(NamedTuple):
    """Some prompts, each on its own line of a cache."""

    cache: Cache
    tokens: Sequences
    columns: Ints
    """How many each prompt fills."""
    logits: Floats


class PromptEncoder:
    def __init__(self, model: UnifiedTransformer, backend: Backend, is_chat: bool) -> None:
        self._model = model
        self._backend = backend
        # Where a context attends both ways, a new turn changes the keys and values of all the others.
        self._remembers = is_chat and model.config.context_attention == "causal" and not model.has_slot
        self._previous: Encoded | None = None

    def encode(self, records: Sequence[Record], latent_ids: Sequence[int]) -> Iterator[Encoded]:
        at_once = BatchOptions(in_tokens=True, batch_size=self._backend.rows_at_once)
        for group in batches(range(len(records)), at_once, lambda index: len(records[index])):
            tokens = Sequences.of([records[index] for index in group])
            yield self._encode(tokens, as_ints(latent_ids[index] for index in group if self._model.has_slot))

    def _encode(self, tokens: Sequences, latent_ids: Ints) -> Encoded:
        layout = self._model.layout(tokens)
        cache = self._backend.cache(len(tokens), layout.width, growth=0)
        work = Pass(tokens, layout, tokens.ends - 1, latent_ids)
        is_remembered = self._remembers and len(tokens) == 1
        if is_remembered and self._previous and (known := _common_start(self._previous.tokens, tokens)):
            cells = Cells(np.zeros(known, np.int64), np.arange(known))
            cache.copy(cells, self._previous.cache, cells)
            rest = np.arange(known, layout.width)
            work = Pass(tokens.at(rest), layout.only(rest), work.wanted - known)
        encoded = Encoded(cache, tokens, tokens.lengths + self._model.has_slot, self._backend.logits(work, cache))
        if is_remembered:
            self._previous = encoded
        return encoded


def _common_start(previous: Sequences, current: Sequences) -> int:
    """Never the whole of `current`, whose last token has to give the logits."""
    length = min(len(previous.token_ids), len(current.token_ids) - 1)
    differs = (previous.id_table()[:length] != current.id_table()[:length]).any(axis=1)
    return int(differs.argmax()) if differs.any() else length
