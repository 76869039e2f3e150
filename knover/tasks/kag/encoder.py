"""PlatoKAG's selector as the encoder that searches documents."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial

from knover.backends.base import Backend, Pass
from knover.checkpoint.adapter import plain_weights
from knover.checkpoint.base import Checkpoint
from knover.common.errors import UserError, counted
from knover.common.steps import Steps, run_to_end
from knover.config.model_config import ModelConfig
from knover.data.batch import Sequences
from knover.data.builders.base import KNOWLEDGE_CUT, LAST_TURN_CUT
from knover.data.dialogue import Dialogue, RowError, knowledge_items
from knover.data.message import messages_of_texts
from knover.data.record import Record
from knover.retrieval.base import Embedded, TextKind, Vectors
from knover.retrieval.encoder import embed_by_length, load_backend
from knover.tasks.kag.outlines import SelectorOutline
from knover.tasks.kag.records import KagBuilder
from knover.tasks.kag.weights import SelectorWeights

logger = logging.getLogger(__name__)

_PROBE = "Éa"  # its ids show whether the tokenizer lowers case and drops accents

Selector = tuple[SelectorOutline, Backend]


def selector_vectors(model: SelectorOutline, backend: Backend, records: Sequence[Record]) -> Vectors:
    sequences = Sequences.of(records)
    return backend.logits(Pass(sequences, model.layout(sequences), sequences.starts))


def load_selector(checkpoint: Checkpoint, config: ModelConfig, backend: str) -> Selector:
    model, weights = SelectorOutline(config, None, None), SelectorWeights(plain_weights(checkpoint))
    return model, load_backend(model, "knover.tasks.kag.model:KnowledgeSelector", weights, backend)


class SelectorEncoder:
    """A query is a conversation, and any other text is a knowledge item. Their match is the plain dot product."""

    uses_cosine = False
    reads_conversations = True

    def __init__(
        self, load: Callable[[], Selector], config: ModelConfig, builder: KagBuilder, checkpoint: Checkpoint
    ) -> None:
        """`load` is called when the first vector is needed, so a job that only writes replies never pays for it."""
        self.size = config.hidden_size
        self._selector = cache(load)
        self._config = config
        self._builder = builder
        self._checkpoint = checkpoint
        self._has_warned = False

    @cached_property
    def fingerprint(self) -> str:
        options, tokenizer = self._builder.options, self._builder.tokenizer
        layout = (options.max_knowledge_len, options.knowledge_truncate, self._builder.last_position)
        digest = hashlib.sha256(repr((self._checkpoint.fingerprint(), self._config, layout)).encode())
        digest.update(repr(tokenizer.encode(_PROBE)).encode())
        for file in tokenizer.files.values():
            digest.update(file.content)
        return digest.hexdigest()

    @property
    def max_tokens(self) -> int:
        return self._builder.options.max_knowledge_len

    def embed(self, texts: Sequence[str], kind: TextKind = "text") -> Vectors:
        return run_to_end(self.embed_in_steps(texts, kind)).vectors

    def embed_conversations(self, conversations: Sequence[Sequence[str]]) -> Vectors:
        return run_to_end(self._embed_records([self._record(turns, is_query=True) for turns in conversations]))

    def embed_in_steps(self, texts: Sequence[str], kind: TextKind = "text", step_tokens: int = 0) -> Steps[Embedded]:
        """A step tokenizes one text, or is one forward pass of about `step_tokens`. 0: what suits the back end."""
        records, cut = [], []
        for index, text in enumerate(texts):
            self._builder.clear_counts()
            records.append(self._record([text], is_query=kind == "query"))
            if self._builder.tally.keys() & {KNOWLEDGE_CUT, LAST_TURN_CUT}:
                cut.append(index)
            yield 1
        if cut and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"The selector saw only a part of {counted(len(cut), 'text')}, beyond max_knowledge_len or "
                "max_src_len. For documents, lower max_passage_len. This is not reported again."
            )
        vectors = yield from self._embed_records(records, step_tokens)
        return Embedded(vectors, sum(map(len, records)), cut)

    def _record(self, texts: Sequence[str], is_query: bool) -> Record:
        texts = [text.encode(errors="replace").decode() for text in texts]  # JSON lets half characters through
        try:
            if is_query:
                return self._builder.query_record(Dialogue(messages_of_texts(texts)))
            return self._builder.knowledge_record(knowledge_items(texts))
        except RowError:
            raise UserError("The selector cannot embed an empty query. Give it some text.") from None
        finally:
            self._builder.forget()

    def _embed_records(self, records: Sequence[Record], step_tokens: int = 0) -> Steps[Vectors]:
        model, backend = self._selector()
        embed = partial(selector_vectors, model, backend)
        return embed_by_length(records, embed, self.size, step_tokens or backend.tokens_per_pass)
