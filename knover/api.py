"""The Python API. docs/python.md has examples."""

import dataclasses
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from knover.common.errors import USER_ERROR_STATUS, Findings, UserError, did_you_mean
from knover.common.lock import FolderLock
from knover.common.paths import BUNDLED
from knover.config.decoding_options import DecodingOptions
from knover.config.options import LIST_SEPARATORS, SPECS
from knover.config.schema import as_text
from knover.data.builders.base import OLD_TURNS_LOST, SYSTEM_TEXT_MOVED, explain_cut
from knover.data.dataset import Example
from knover.data.dialogue import Dialogue, RowError
from knover.data.live import dialogue_of_messages, live_example, persona_items
from knover.data.message import ASSISTANT, Message, messages_of_texts
from knover.decoding.ranking import Candidate
from knover.decoding.reply_text import stop_texts
from knover.planning.plan import make_plan
from knover.planning.plugins import read_with_plugins
from knover.runtime import device
from knover.tasks.table import task_spec

if TYPE_CHECKING:
    from knover.decoding.decoder import Decoder
    from knover.decoding.draft import Draft
    from knover.decoding.engine import ReplyEngine
    from knover.tasks.base import Task

logger = logging.getLogger("knover")

Turns = str | Sequence[str] | Sequence[Mapping[str, Any]]
"""One turn; alternating turns, the last of them the user's; or OpenAI's messages."""

_DECODING = [name for name, spec in SPECS.items() if spec.owner is DecodingOptions and name != "mem_efficient"]


def load(model: str | os.PathLike[str], /, **options: object) -> "Chatbot":
    """Load a checkpoint, a Hugging Face folder or a name on the hub. `options` are those of docs/options.md.

    Raises UserError for whatever the caller can mend.
    """
    if not isinstance(model, str | os.PathLike):
        raise UserError(f"model must be a path or a name on the hub, not {type(model).__name__}.")
    findings = Findings()
    flags = [f"--{_setting(name, value)}" for name, value in {"init_params": os.fspath(model), **options}.items()]
    sources = read_with_plugins("load", flags, {}, findings, origin="knover.load")
    plan = make_plan("load", sources, FolderLock(), findings)
    for message in (*findings.warnings, *findings.notes):
        logger.warning(message)
    device.start()
    from knover.commands.building import build_task  # it loads Paddle

    return Chatbot(build_task(plan))


def run(conf: str | os.PathLike[str], /, **overrides: object) -> None:
    """Run a conf or a YAML file as job.sh does, in a process of its own, and wait for it.

    Raises UserError with the job's errors, or CalledProcessError if it ends in another way.
    """
    settings = [_setting(name, value) for name, value in overrides.items()]
    command = ["bash", str(BUNDLED / "scripts" / "local" / "job.sh"), os.fspath(conf)]
    environment, problems = {**os.environ, "KNOVER_PYTHON": sys.executable}, []
    with subprocess.Popen([*command, *settings], env=environment, stderr=subprocess.PIPE, errors="replace") as job:
        assert job.stderr
        try:
            for line in job.stderr:
                sys.stderr.write(line)
                if line.startswith("error: "):
                    problems.append(line.removeprefix("error: ").rstrip())
        except KeyboardInterrupt:
            job.terminate()
            sys.stderr.write(job.stderr.read())  # until training has saved
            raise
    if job.returncode == USER_ERROR_STATUS and problems:
        raise UserError(*problems)
    if job.returncode:
        raise subprocess.CalledProcessError(job.returncode, command)


def _setting(name: str, value: object) -> str:
    if isinstance(value, list | tuple) and name in LIST_SEPARATORS:
        value = LIST_SEPARATORS[name].join(map(as_text, value))
    if isinstance(value, list | tuple | set | Mapping):
        raise UserError(f"{name}: expected one value, found a {type(value).__name__}.")
    return f"{name}={as_text(value)}"


@dataclasses.dataclass(frozen=True)
class Prediction:
    """What a classifier says. A label is a name, or an index if the classes have no names."""

    label: str | int
    probabilities: dict[str | int, float]
    """Of every label, the likeliest first."""


class Chatbot:
    """A loaded model. Get one from `load`. It keeps no conversation, and threads may share it.

    Each method takes `persona`, as items joined by [SEP]. Those that write also take `seed`, `stop` texts, and any
    decoding option, such as `topk` or `max_dec_len`, for that call alone.
    """

    def __init__(self, task: "Task[Any, Any]") -> None:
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
        return self._pieces(*self._begin(turns, persona, seed, stop, decoding))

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
        draft, decoder = self._begin(turns, persona, seed, stop, decoding)
        with self._lock:
            decoder.run_to_the_end()
            return self._engine.finish(draft)

    def score(self, turns: Turns, reply: str, *, persona: str = "") -> float:
        """A generator's log-probability of the reply and its end, in nats; a reranker's probability that it fits."""
        if not isinstance(reply, str):
            raise UserError(f"reply must be one string, not {type(reply).__name__}.")
        dialogue = dataclasses.replace(_dialogue(turns, persona), reply=Message(ASSISTANT, reply))
        with self._lock:
            return self._task.score(self._example(dialogue))

    def classify(self, turns: Turns, *, persona: str = "") -> Prediction:
        """A classifier's label for a message or a dialogue. The last turn may be either speaker's."""
        if not self._is_classifier:
            raise UserError(f"{self._task.options.model.model} has no labels. Train one with model=Classifier.")
        dialogue = _dialogue(turns, persona, may_end_with_reply=True)
        if dialogue.reply:
            dialogue = dataclasses.replace(dialogue, context=(*dialogue.context, dialogue.reply), reply=None)
        with self._lock:
            [fields] = self._task.predict([self._example(dialogue)])
        likeliest_first = sorted(fields["probabilities"].items(), key=lambda item: -item[1])
        return Prediction(fields["label"], dict(likeliest_first))

    @property
    def _is_classifier(self) -> bool:
        return "probabilities" in task_spec(self._task.options).scored_fields

    def _example(self, dialogue: Dialogue) -> Example:
        try:
            example, cuts = live_example(self._task.new_builder(), self._task.model.config, dialogue)
        except RowError as error:
            raise UserError(f"The model cannot take this input: {error}") from None
        _report(cuts)
        return example

    @property
    def _engine(self) -> "ReplyEngine":
        engine: ReplyEngine | None = getattr(self._task, "engine", None)
        if self._is_classifier:
            raise UserError("A classifier cannot write replies. Use classify.")
        if engine is None:
            raise UserError("A reranker cannot write replies. Use score, or name it in nsp_init_params.")
        return engine

    def _begin(
        self, turns: Turns, persona: str, seed: int | None, stop: str | Sequence[str], decoding: Mapping[str, object]
    ) -> "tuple[Draft, Decoder]":
        from knover.decoding.draft import Request

        if stop and not (isinstance(stop, Collection) and all(isinstance(text, str) for text in stop)):
            raise UserError("stop must be a string or a list of strings.")
        engine = self._engine
        options = self._decoding({**decoding, **({} if seed is None else {"generate_seed": seed})})
        request = Request(_dialogue(turns, persona), options, stop_texts(stop))
        with self._lock:
            decoder = engine.decoder()
            try:
                draft = engine.begin(request, decoder)
            except RowError as error:
                raise UserError(f"The model cannot take this input: {error}") from None
        _report(draft.cuts)
        return draft, decoder

    def _pieces(self, draft: "Draft", decoder: "Decoder") -> Iterator[str]:
        while decoder.is_busy:
            with self._lock:
                decoder.step()
                winner = self._engine.finish(draft, winner_only=True)[0] if draft.is_done else None
                text = draft.fresh_text(winner)
            if text:
                yield text

    def _decoding(self, changes: Mapping[str, object]) -> DecodingOptions:
        options = self._task.options
        for name, value in changes.items():
            if name not in _DECODING:
                raise UserError(f"{name} is not a decoding option.{did_you_mean(name, _DECODING)}")
            try:
                options = options.replace(**{name: SPECS[name].parse(value)})
            except ValueError as error:
                raise UserError(f"{name}: {error}") from None
        for name in changes:
            if reason := options.why_unused(name):
                raise UserError(f"{name} is {reason}. Change that too, or leave it out.")
        return options.decoding


def _dialogue(turns: Turns, persona: str, may_end_with_reply: bool = False) -> Dialogue:
    given: list[object] = list(turns) if isinstance(turns, Sequence) and not isinstance(turns, str) else [turns]
    texts = [turn for turn in given if isinstance(turn, str)]
    messages = [turn for turn in given if isinstance(turn, Mapping)]
    if not given or len(given) not in (len(texts), len(messages)):
        raise UserError("turns must be a string, a list of strings, or a list of messages, and not empty.")
    if not isinstance(persona or "", str):
        raise UserError("persona must be one string. Join its items with [SEP].")
    try:
        if messages:
            dialogue = dialogue_of_messages(messages, allows_prefill=may_end_with_reply)
        else:
            dialogue = Dialogue(messages_of_texts(texts))
    except RowError as error:
        raise UserError(f"turns: {error}") from None
    return dataclasses.replace(
        dialogue, knowledge=(*(persona_items(persona or "") or ()), *(dialogue.knowledge or ())) or None
    )


def _report(cuts: Sequence[str]) -> None:
    for cut in cuts:  # a long chat loses its oldest turns as a matter of course
        logger.log(logging.INFO if cut in (OLD_TURNS_LOST, SYSTEM_TEXT_MOVED) else logging.WARNING, explain_cut(cut))
