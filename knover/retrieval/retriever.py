"""Giving a dialogue the passages that fit it as its knowledge, and naming them as its sources."""

import dataclasses
import json
import logging
import threading
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from knover.common.errors import did_you_mean, excerpt
from knover.common.steps import Steps, run_to_end
from knover.config.document_options import DocumentOptions
from knover.data.builders.base import RecordBuilder
from knover.data.dialogue import DOCUMENT_IDS, TURN_SEPARATOR, Dialogue, RowError, Source
from knover.data.live import persona_items, separator_as_text
from knover.data.message import SYSTEM, Message
from knover.retrieval.cache import key_of
from knover.retrieval.entries import as_id
from knover.retrieval.index import Index
from knover.retrieval.passages import Passage, count_words, first_words
from knover.retrieval.search import Hit, PassageReranker, recent_turns, search

logger = logging.getLogger(__name__)

_MARGIN = 0.15
"""A passage that scores this much less than the best one would only distract the model."""
_FEWEST_WORDS = 4
_REMEMBERED_SEARCHES = 100_000
_HIT_FIELDS = np.dtype("i4, f4, f4")
_IDS_COMPARED = 2000


class Retriever:
    def __init__(self, index: Index, options: DocumentOptions, reranker: PassageReranker | None = None) -> None:
        self.index = index
        self._options = options
        self._reranker = reranker
        self._lock = threading.Lock()  # in training, a thread reads rows while validation does
        self._remembered: dict[bytes, NDArray[np.void]] = {}
        self._has_warned = False

    def ground(self, dialogue: Dialogue, builder: RecordBuilder) -> Dialogue:
        return run_to_end(self.ground_in_steps(dialogue, builder))

    def ground_in_steps(self, dialogue: Dialogue, builder: RecordBuilder) -> Steps[Dialogue]:
        """For a live turn. `builder` is the generator's, and gives the budget. A second call changes nothing."""
        if dialogue.sources is not None:
            return dialogue
        hits = yield from search(self.index, recent_turns(dialogue.context), self._reranker)
        knowledge = dialogue.knowledge or persona_items(builder.options.persona)
        return self._with_passages(dataclasses.replace(dialogue, knowledge=knowledge), self._fitting(hits), builder)

    def ground_row(self, dialogue: Dialogue, builder: RecordBuilder, is_learnt: bool = False) -> Dialogue:
        """For a row of a file. Raises RowError.

        A row that `is_learnt` always gets a passage that it names, or the model would learn to make facts up.
        """
        wanted = self.wanted(dialogue)
        found = self.search(dialogue)
        hits = self._fitting(found)
        if is_learnt and wanted and not (hits and hits[0].passage in wanted):
            right = next((hit for hit in found if hit.passage in wanted), Hit(wanted[0], 0.0, 0.0))
            others = [hit for hit in hits if hit.passage != right.passage][: self._options.max_passages - 1]
            # Its place varies, or the model would learn to read the first passage only.
            place = key_of(recent_turns(dialogue.context))[0] % (len(others) + 1)
            grounded = self._with_passages(dialogue, [*others[:place], right, *others[place:]], builder)
            if any(source["id"] == self.index.passages[right.passage].id for source in grounded.sources or ()):
                return grounded
            hits = [right, *others]
        return self._with_passages(dialogue, hits, builder)

    def sources(self, dialogue: Dialogue) -> tuple[Source, ...]:
        """The passages that fit, whatever their length."""
        hits = self._fitting(self.search(dialogue))
        return tuple(_source(self.index.passages[hit.passage], hit.score) for hit in hits)

    def search(self, dialogue: Dialogue) -> list[Hit]:
        """For a row of a file. The result is remembered, since rows are read more than once."""
        turns = recent_turns(dialogue.context)
        key = key_of(turns)
        table = self._remembered.get(key)
        if table is None:
            with self._lock:
                table = np.array(run_to_end(search(self.index, turns, self._reranker)), _HIT_FIELDS)
            if len(self._remembered) < _REMEMBERED_SEARCHES:
                self._remembered[key] = table
        return [Hit(*row) for row in table.tolist()]

    def wanted(self, dialogue: Dialogue) -> list[int]:
        """The passages that a row's document_ids name. Raises RowError for an id that is in no document."""
        by_id = self.index.by_id
        text = dialogue.fields.get(DOCUMENT_IDS, "")
        if not text or not _ends_its_conversation(dialogue):
            return []
        passages = []
        for name in [text.strip()] if text.strip() in by_id else split_ids(text):
            if name not in by_id:
                hint = did_you_mean(name, list(by_id)[:_IDS_COMPARED])
                raise RowError(
                    f"{DOCUMENT_IDS} has {excerpt(name)}, which is no id or file in {self._options.documents}."
                    + (hint or f" An id there is {excerpt(self.index.passages[0].id)}.")
                )
            passages += by_id[name]
        return passages

    def rank_of_wanted(self, dialogue: Dialogue) -> int | None:
        """The place of the first right document, from 1, or 0 if the search misses them all. None if it names none."""
        wanted = set(self.wanted(dialogue))
        if not wanted:
            return None
        ahead: set[str] = set()
        for hit in self.search(dialogue):
            if hit.passage in wanted:
                return len(ahead) + 1
            ahead.add(self.index.passages[hit.passage].id)
        return 0

    def _fitting(self, hits: Sequence[Hit]) -> list[Hit]:
        options = self._options
        if self._reranker:  # the scores of the others lack its share
            hits = hits[: self._reranker.depth]
        if options.min_relevance:
            hits = [
                hit for hit in hits if hit.relevance >= options.min_relevance and hit.score >= hits[0].score - _MARGIN
            ]
        by_text: dict[str, Hit] = {}
        for hit in hits:  # a copy of a file adds nothing
            by_text.setdefault(self.index.passages[hit.passage].titled_text, hit)
        return list(by_text.values())[: options.max_passages]

    def _with_passages(self, dialogue: Dialogue, hits: Sequence[Hit], builder: RecordBuilder) -> Dialogue:
        """The dialogue's own knowledge stays in front. Only the best passage is ever cut; others fit whole or not."""
        tokenizer = builder.tokenizer
        separator = separator_as_text(tokenizer)

        def item(passage: Passage) -> Message:
            return Message(SYSTEM, passage.titled_text.strip().replace(TURN_SEPARATOR, separator))

        def size(message: Message) -> int:
            return len(tokenizer.ids_of_turn(message)) + 1  # with what separates it from the next

        # Without a budget for knowledge, it leads the context, as a persona does.
        budget = builder.options.max_knowledge_len or builder.options.max_src_len // 2
        knowledge = [message for message in dialogue.knowledge or () if message.content]
        has_system_turn = tokenizer.record_style == "chat"
        room = budget - 1 - sum(map(size, knowledge if has_system_turn else dialogue.background()))

        def fits(passage: Passage) -> bool:
            return size(item(passage)) <= room

        sources: list[Source] = []
        for hit in hits:
            passage = self.index.passages[hit.passage]
            if item(passage) not in knowledge:
                if not fits(passage):
                    if sources:
                        continue
                    self._warn_of_budget(builder)
                    start = _longest_start(passage, fits)
                    if not start:
                        break
                    passage = start
                knowledge.append(item(passage))
                room -= size(knowledge[-1])
            sources.append(_source(passage, hit.score))
        if not sources:
            return dataclasses.replace(dialogue, sources=())
        return dataclasses.replace(dialogue, knowledge=tuple(knowledge), sources=tuple(sources))

    def _warn_of_budget(self, builder: RecordBuilder) -> None:
        if not self._has_warned:
            self._has_warned = True
            budget = "max_knowledge_len" if builder.options.max_knowledge_len else "half of max_src_len"
            logger.warning(
                f"The best passage does not fit {budget} beside any other knowledge, so it is cut or left out. "
                "Raise that budget, or lower max_passage_len. This is not reported again."
            )


def split_ids(text: str) -> list[str]:
    """A JSON list, or ids separated by commas, semicolons or [SEP], as a table's cell has them."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if isinstance(value, list):
        names = [str(name) for name in value if name is not None]
    else:  # pandas writes a list as Python does
        parts = text.replace("[SEP]", ",").replace(";", ",").replace("\n", ",").split(",")
        names = [part.strip().strip("[]").strip("'\"") for part in parts]
    return [as_id(name) for name in names if name.strip()]


def _ends_its_conversation(dialogue: Dialogue) -> bool:
    """A conversation's document_ids are for its last question."""
    turns = len(dialogue.context) + (dialogue.reply is not None)
    return not dialogue.conversation or turns >= len(dialogue.conversation.messages)


def _longest_start(passage: Passage, fits: Callable[[Passage], bool]) -> Passage | None:
    longest, low, high = None, _FEWEST_WORDS, count_words(passage.text)
    while low <= high:
        middle = (low + high) // 2
        start = passage._replace(text=first_words(passage.text, middle))
        if fits(start):
            longest, low = start, middle + 1
        else:
            high = middle - 1
    return longest


def _source(passage: Passage, score: float) -> Source:
    source: Source = {"text": passage.text, "title": passage.title, "id": passage.id, "file": passage.file}
    return source | ({"url": passage.url} if passage.url else {}) | {"score": round(score, 4)}
