"""A feedback file is a log, in which later lines overrule earlier ones. This works out what still stands."""

import hashlib
import json
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from knover.data.dialogue import RowError
from knover.data.feedback import is_feedback
from knover.data.feedback.entries import Correction, Entry, Rating, Reply, parse_entry
from knover.data.feedback.log import ends_cut_off
from knover.data.message import ASSISTANT
from knover.data.remarks import Remarks

Records = Iterator[tuple[int, Any]]


class _Verdict(NamedTuple):
    """What an entry says about a reply: thumbs up or down, or that it is better than another."""

    reply: Reply
    label: bool | None = None
    rejected: Reply | None = None


class _Newest(NamedTuple):
    time: datetime
    line: int
    marks: list[tuple[bytes, bool]]
    """The digest of each reply that the entry calls good or bad, and which of the two."""


class FeedbackIndex:
    """Made in a first pass over a whole file. It holds a few numbers for each id, and no text."""

    def __init__(self, path: Path, records: Records) -> None:
        self._newest: dict[str, _Newest] = {}
        self._last_line = 0
        self._ends_cut_off = ends_cut_off(path)
        for self._last_line, record in records:
            if not is_feedback(record):
                continue
            try:
                entry = parse_entry(record)
            except RowError:
                continue  # the second pass reports it
            earlier = self._newest.get(entry.id)
            # By time and not by place, so that files may be joined or shuffled in any order.
            if earlier is None or entry.time >= earlier.time:
                self._newest[entry.id] = _Newest(entry.time, self._last_line, _marks(entry))
        self._marks = {mark for newest in self._newest.values() for mark in newest.marks}

    def standing(self, records: Records, remarks: Remarks) -> Records:
        """The second pass. Feedback lines become entries, if they still stand, and other records pass through."""
        for line, record in records:
            if line > self._last_line:
                remarks["lines were added while the file was read, and are left out"] += 1
            elif line == self._last_line and self._ends_cut_off and isinstance(record, RowError):
                remarks.warn("lines at the end of the file are cut off, as by a crash, and are left out")
            elif not is_feedback(record):
                yield line, record
            else:
                try:
                    entry = parse_entry(record)
                except RowError as error:
                    yield line, error
                    continue
                if entry.id in self._newest and self._newest[entry.id].line == line:
                    yield line, entry
                else:
                    remarks["lines of feedback were changed later, and are left out"] += 1

    def conversations(self, records: Records, remarks: Remarks) -> Records:
        """Like `standing`, with each entry as records of `messages` that carry thumbs or a rejected reply."""
        for line, entry in self.standing(records, remarks):
            if not isinstance(entry, Entry):
                yield line, entry
                continue
            verdicts = _verdicts(entry)
            if not verdicts:
                what = "ratings were taken back" if isinstance(entry, Rating) else "votes are tied"
                remarks[f"{what}, and are left out"] += 1
            for verdict in verdicts:
                if objection := self._objection(entry, verdict):
                    remarks.warn(f"{objection}, and are left out")
                else:
                    yield line, _as_record(entry, verdict)

    def _objection(self, entry: Entry, verdict: _Verdict) -> str | None:
        """Why a verdict would teach something that nobody meant."""
        digest = _digest(entry, verdict.reply)
        if verdict.rejected and _digest(entry, verdict.rejected) == digest:
            return "pairs have the same reply twice"
        if verdict.label is False:
            is_disputed = (digest, True) in self._marks
        else:
            is_disputed = (digest, False) in self._marks
        if is_disputed:
            return "replies are marked as good in one line and as bad in another"
        if verdict.label is not False and verdict.reply.is_unfinished:
            return "good replies are unfinished, which would teach a model to stop early"
        return None


def _verdicts(entry: Entry) -> list[_Verdict]:
    if isinstance(entry, Rating):
        return [] if entry.label is None else [_Verdict(entry.reply, entry.label)]
    if isinstance(entry, Correction):
        return [_Verdict(entry.better, rejected=entry.reply)]
    return {
        "a": [_Verdict(entry.a, rejected=entry.b)],
        "b": [_Verdict(entry.b, rejected=entry.a)],
        "tie": [],
        "both_bad": [_Verdict(entry.a, False), _Verdict(entry.b, False)],
    }[entry.choice]


def _marks(entry: Entry) -> list[tuple[bytes, bool]]:
    """A reply that a user has replaced counts as bad. One that has only lost a vote does not."""
    if isinstance(entry, Correction):
        return [(_digest(entry, entry.reply), False)]
    return [(_digest(entry, reply), label) for reply, label, _ in _verdicts(entry) if label is not None]


def _digest(entry: Entry, reply: Reply) -> bytes:
    """The same for the same reply to the same prompt and knowledge."""
    texts = [*(f"{turn.role}:{turn.content}" for turn in entry.prompt), *entry.knowledge, reply.content]
    return hashlib.sha256(json.dumps([text.strip() for text in texts]).encode()).digest()


def _as_record(entry: Entry, verdict: _Verdict) -> dict[str, Any]:
    messages = [turn.model_dump() for turn in entry.prompt]
    for message in messages:
        if message["role"] == ASSISTANT:  # this entry says nothing about earlier replies, which may be bad
            message["weight"] = 0
    reply = _as_message(verdict.reply) | {"label": verdict.label, "knowledge": entry.knowledge}
    if verdict.rejected:
        reply["rejected"] = [_as_message(verdict.rejected)]
    return {"messages": [*messages, reply]}


def _as_message(reply: Reply) -> dict[str, Any]:
    return {"role": ASSISTANT, "content": reply.content, "reasoning_content": reply.reasoning_content}
