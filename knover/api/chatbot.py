"""A loaded model, and what Python can ask of it."""

import dataclasses
import logging
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, get_args

from knover.api.arguments import Turns, dialogue_of, request_of
from knover.common.errors import UserError
from knover.data.builders.base import OLD_TURNS_LOST, SYSTEM_TEXT_MOVED, explain_cut
from knover.data.dataset import Example
from knover.data.dialogue import Dialogue, RowError
from knover.data.live import dialogue_of_messages, live_example
from knover.data.message import ASSISTANT, Message
from knover.decoding.controls import ControlError
from knover.decoding.decoder import Decoder
from knover.decoding.draft import Draft, Request
from knover.decoding.engine import ReplyEngine
from knover.decoding.ranking import Candidate
from knover.retrieval.base import TextKind, Vectors
from knover.tasks.base import Task
from knover.tasks.table import task_spec

logger = logging.getLogger("knover")


@dataclasses.dataclass(frozen=True)
class Prediction:
    """What a classifier says. A label is a name, or an index if the classes have no names."""

    label: str | int
    probabilities: dict[str | int, float]
    """Of every label, the likeliest first."""


class Chatbot:
    """A loaded model. Get one from `load`. It keeps no conversation, and threads may share it.

    Each method takes `persona`, as items joined by [SEP]. Those that write also take `seed`, `stop` texts, and any
    decoding option, by its own name or OpenAI's, for that call alone.
    """

    def __init__(self, task: Task[Any, Any]) -> None:
        self._task = task
        self._lock = threading.Lock()

    def reply(
        self,
        turns: Turns,
        *,
        persona: str = "",
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        **decoding: object,
    ) -> str:
        """The best next turn."""
        return "".join(self.stream(turns, persona=persona, seed=seed, stop=stop, **decoding))

    def stream(
        self,
        turns: Turns,
        *,
        persona: str = "",
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        **decoding: object,
    ) -> Iterator[str]:
        """The same reply in pieces. Where it is chosen among several candidates, it comes in one."""
        return self._pieces(*self._begin_one(turns, persona, seed, stop, decoding))

    def candidates(
        self,
        turns: Turns,
        *,
        persona: str = "",
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        **decoding: object,
    ) -> list[Candidate]:
        """All the candidates with all their scores, best first."""
        draft, decoder = self._begin_one(turns, persona, seed, stop, decoding)
        with self._lock:
            decoder.run_to_the_end()
            return self._finish(draft)

    def respond(
        self,
        turns: Turns,
        *,
        persona: str = "",
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        **decoding: object,
    ) -> Candidate:
        """The best next turn in full: its text, and apart from that its reasoning, tool calls and sources."""
        draft, decoder = self._begin_one(turns, persona, seed, stop, self._parsing(decoding))
        with self._lock:
            decoder.run_to_the_end()
            return self._finish(draft, winner_only=True)[0]

    def reply_batch(
        self,
        conversations: Iterable[Turns],
        *,
        persona: str = "",
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        **decoding: object,
    ) -> list[str]:
        """What `reply` gives for each conversation, in less time, since they are decoded together."""
        return [winner.text for winner in self._winners(conversations, persona, seed, stop, decoding)]

    def respond_batch(
        self,
        conversations: Iterable[Turns],
        *,
        persona: str = "",
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        **decoding: object,
    ) -> list[Candidate]:
        """The same for `respond`."""
        return self._winners(conversations, persona, seed, stop, self._parsing(decoding))

    def score(self, turns: Turns, reply: str, *, persona: str = "") -> float:
        """A generator's log-probability of the reply and its end, in nats; a reranker's probability that it fits."""
        if not isinstance(reply, str):
            raise UserError(f"reply must be one string, not {type(reply).__name__}.")
        dialogue = dataclasses.replace(
            dialogue_of(turns, persona, dialogue_of_messages), reply=Message(ASSISTANT, reply)
        )
        with self._lock:
            return self._task.score(self._example(dialogue))

    def classify(self, turns: Turns, *, persona: str = "") -> Prediction:
        """A classifier's label for a message or a dialogue. The last turn may be either speaker's."""
        if not self._is_classifier:
            raise UserError(f"{self._task.options.model.model} has no labels. Train one with model=Classifier.")
        dialogue = dialogue_of(turns, persona, partial(dialogue_of_messages, allows_prefill=True))
        if dialogue.reply:
            dialogue = dataclasses.replace(dialogue, context=(*dialogue.context, dialogue.reply), reply=None)
        with self._lock:
            [fields] = self._task.predict([self._example(dialogue)])
        likeliest_first = sorted(fields["probabilities"].items(), key=lambda item: -item[1])
        return Prediction(fields["label"], dict(likeliest_first))

    def embed(self, texts: str | Iterable[str], *, kind: TextKind = "text") -> Vectors:
        """A float32 array with a row for each text, or for one string its vector. `kind` may be query or passage."""
        encoder = self._task.encoder
        if encoder is None:
            raise UserError(
                "This model cannot embed texts. Load an encoder, such as sentence-transformers/all-MiniLM-L6-v2, "
                "or name one in embedding_model."
            )
        given = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]
        if not all(isinstance(text, str) for text in given):
            raise UserError("texts must be a string or a list of strings.")
        if kind not in get_args(TextKind):
            raise UserError(f"kind must be one of {', '.join(get_args(TextKind))}.")
        with self._lock:
            vectors = encoder.embed(given, kind)
        return vectors.reshape(-1) if isinstance(texts, str) else vectors

    @property
    def _is_classifier(self) -> bool:
        return "probabilities" in task_spec(self._task.options).scored_fields

    def _example(self, dialogue: Dialogue) -> Example:
        task, builder = self._task, self._task.new_builder()
        try:
            if task.retriever and task_spec(task.options).reads_knowledge:
                dialogue = task.retriever.ground(dialogue, builder)
            example, cuts = live_example(builder, task.model.config, dialogue)
        except RowError as error:
            raise UserError(f"The model cannot take this input: {error}") from None
        _report(cuts)
        return example

    @property
    def _engine(self) -> ReplyEngine:
        engine: ReplyEngine | None = getattr(self._task, "engine", None)
        if self._is_classifier:
            raise UserError("A classifier cannot write replies. Use classify.")
        if engine is None and self._task.own_encoder:
            raise UserError("An encoder cannot write replies. Use embed.")
        if engine is None:
            raise UserError("A reranker cannot write replies. Use score, or name it in nsp_init_params.")
        return engine

    def _parsing(self, decoding: Mapping[str, object]) -> Mapping[str, object]:
        return decoding if self._task.options.is_given("parse_reply") else {"parse_reply": True, **decoding}

    def _begin_one(
        self, turns: Turns, persona: str, seed: int | None, stop: str | Sequence[str], decoding: Mapping[str, object]
    ) -> tuple[Draft, Decoder]:
        decoder = self._engine.decoder()
        return self._begin(request_of(turns, persona, seed, stop, decoding, self._task.options), decoder), decoder

    def _begin(self, request: Request, decoder: Decoder) -> Draft:
        with self._lock:
            try:
                draft = self._engine.begin(request, decoder)
            except ControlError as error:
                raise UserError(str(error)) from None
            except RowError as error:
                raise UserError(f"The model cannot take this input: {error}") from None
        _report(draft.cuts)
        for note in draft.notes:
            logger.warning(note)
        return draft

    def _finish(self, draft: Draft, winner_only: bool = False) -> list[Candidate]:
        candidates = self._engine.finish(draft, winner_only)
        return [dataclasses.replace(candidate, sources=draft.sources or []) for candidate in candidates]

    def _pieces(self, draft: Draft, decoder: Decoder) -> Iterator[str]:
        while decoder.is_busy:
            with self._lock:
                decoder.step()
                winner = self._engine.finish(draft, winner_only=True)[0] if draft.is_done else None
                text = draft.fresh_text(winner)
            if text:
                yield text

    def _winners(
        self,
        conversations: Iterable[Turns],
        persona: str,
        seed: int | None,
        stop: str | Sequence[str],
        decoding: Mapping[str, object],
    ) -> list[Candidate]:
        """Continuous batching: a conversation starts as soon as the cache has room for it."""
        if isinstance(conversations, str | Mapping) or not isinstance(conversations, Iterable):
            raise UserError("conversations must be a list, each of whose items is one conversation's turns.")
        engine, decoder = self._engine, self._engine.decoder()
        running: dict[int, Draft] = {}
        winners: dict[int, Candidate] = {}

        def step() -> None:
            with self._lock:
                decoder.step()
                for index in [index for index, draft in running.items() if draft.is_done]:
                    winners[index] = self._finish(running.pop(index), winner_only=True)[0]

        for index, turns in enumerate(conversations):
            while sum(draft.cache_tokens for draft in running.values()) >= engine.cache_budget:
                step()
            try:
                request = request_of(turns, persona, seed, stop, decoding, self._task.options)
                running[index] = self._begin(request, decoder)
            except UserError as error:
                raise UserError(f"conversations[{index}]: {error}") from None
        while running:
            step()
        return [winners[index] for index in sorted(winners)]


def _report(cuts: Sequence[str]) -> None:
    for cut in cuts:  # a long chat loses its oldest turns as a matter of course
        logger.log(logging.INFO if cut in (OLD_TURNS_LOST, SYSTEM_TEXT_MOVED) else logging.WARNING, explain_cut(cut))
