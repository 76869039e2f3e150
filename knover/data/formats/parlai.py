"""ParlAI's text format, and ConvAI2's numbered lines."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from knover.common.errors import excerpt, nearest
from knover.data.conversation import Conversation
from knover.data.dialogue import RowError, knowledge_items
from knover.data.formats.conversation import ConversationFormat
from knover.data.message import ASSISTANT, USER, Message
from knover.data.parsing.values import knowledge_of, take_marks

_PERSONA, _PARTNERS_PERSONA, _SILENCE = "your persona:", "partner's persona:", "__SILENCE__"
_ESCAPES = {"\\n": "\n", "\\t": "\t", "__PIPE__": "|"}
_ESCAPE = re.compile("|".join(map(re.escape, _ESCAPES)))
_PARLAI_KEYS = ("text", "labels", "eval_labels", "label_candidates", "episode_done")
_SPACES_BEFORE_KEY = re.compile(r" (labels|eval_labels|episode_done):")


class _Line(NamedTuple):
    text: str = ""
    labels: str | None = None
    has_candidates: bool = False
    starts_episode: bool = False
    ends_episode: bool = False
    error: RowError | None = None
    reply: Message = Message(ASSISTANT, "")
    """The reply's marks and knowledge."""
    has_media: bool = False


@lru_cache
def _resembled_key(key: str) -> str | None:
    return nearest(key, _PARLAI_KEYS, cutoff=0.7)


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda found: _ESCAPES[found.group()], text)


def _escaped(text: str) -> str:
    for escape, character in _ESCAPES.items():
        text = text.replace(character, escape)
    return text


class _EpisodeFormat(ConversationFormat):
    """A line has what the user said and the reply. One bad line spoils its whole episode."""

    @abstractmethod
    def _read(self, line: str) -> _Line: ...

    def conversations(self) -> Iterator[tuple[int, Conversation | RowError]]:
        episode: list[tuple[int, _Line]] = []
        for number, text in self.file:
            if not text.strip():
                continue
            line = self._read(text)
            if episode and (line.starts_episode or episode[-1][1].ends_episode):
                yield self._conversation(episode)
                episode = []
            episode.append((number, line))
        if episode:
            yield self._conversation(episode)

    def _conversation(self, episode: list[tuple[int, _Line]]) -> tuple[int, Conversation | RowError]:
        conversation = Conversation()
        for number, line in episode:
            if line.error:
                return number, line.error
            said = []
            for part in map(str.strip, _unescaped(line.text).split("\n")):
                if part.startswith(_PERSONA):
                    conversation.knowledge += knowledge_items([part.removeprefix(_PERSONA).strip()])
                elif part.startswith(_PARTNERS_PERSONA):
                    self.remarks["lines of the partner's persona are left out"] += 1
                elif part != _SILENCE:
                    said.append(part)
            if said or line.has_media:
                conversation.add(Message(USER, "\n".join(said).strip(), has_media=line.has_media), self.remarks)
            if line.labels is not None:
                reply, *others = line.labels.split("|")
                conversation.add(line.reply._replace(content=_unescaped(reply).strip()), self.remarks)
                self.remarks["further labels are left out"] += len(others)
            self.remarks["lists of candidates are left out"] += line.has_candidates
        return episode[0][0], conversation


class ParlaiFormat(_EpisodeFormat):
    @classmethod
    def recognises(cls, start: str) -> bool:
        return re.match(r"(\w+:[^\t\n]*\t)*text:", start) is not None

    def _read(self, line: str) -> _Line:
        parts = [field.partition(":") for field in line.split("\t") if field.strip()]
        fields = {key.strip(): value for key, _, value in parts}
        ends = fields.get("episode_done", "").strip().lower() in ("true", "1")
        if "text" not in fields or not all(colon for _, colon, _ in parts):
            return _Line(ends_episode=ends, error=RowError(f"expected text:...<TAB>labels:..., found {excerpt(line)}."))
        for value in fields.values():
            if (spaced := _SPACES_BEFORE_KEY.search(value)) and spaced[1] not in fields:
                error = RowError(
                    f"expected a tab before {spaced[1]}:, found spaces in {excerpt(line)}. Put a tab there."
                )
                return _Line(ends_episode=ends or "episode_done:" in line, error=error)
        self.remarks.records += 1
        labels = fields.get("labels", fields.get("eval_labels"))
        read = _Line(fields["text"], labels, "label_candidates" in fields, ends_episode=ends)
        others = {key: value.strip() for key, value in fields.items() if key not in _PARLAI_KEYS}
        try:
            return self._with_other_fields(read, others) if others else read
        except RowError as error:
            return read._replace(error=error)

    def _with_other_fields(self, line: _Line, fields: dict[str, str]) -> _Line:
        names = self.reading.names.message
        for key in list(fields):
            if not names.meaning(key) and (meant := _resembled_key(key)):
                self.remarks.unused_key(key, resembles=meant)
                del fields[key]
        found = names.read(fields, self.remarks)
        weight, label = take_marks(found, self.remarks)
        facts = knowledge_of(_unescaped(found.pop("knowledge", "")))
        has_media = bool(found.pop("media", None))
        names.count_unused(fields, found, self.remarks)
        return line._replace(
            reply=Message(ASSISTANT, "", weight=weight, label=label, knowledge=facts), has_media=has_media
        )

    @classmethod
    def conversation_lines(cls, conversations: Iterable[Conversation]) -> Iterator[str]:
        for conversation in conversations:
            persona = "".join(f"{_PERSONA} {item}\n" for item in conversation.background())
            pairs = list(conversation.exchanges())
            for index, (said, turn) in enumerate(pairs):
                text = _escaped(persona * (index == 0) + (said or _SILENCE))
                yield f"text:{text}\tlabels:{_escaped(turn.content)}" + "\tepisode_done:True" * (
                    index == len(pairs) - 1
                )


class ConvAI2Format(_EpisodeFormat):
    @classmethod
    def recognises(cls, start: str) -> bool:
        return start.startswith("1 ") and "\t" in start

    def _read(self, line: str) -> _Line:
        number, _, rest = line.replace("\xa0", " ").strip(" ").partition(" ")
        text, *others = rest.rstrip("\t").split("\t")
        is_persona = text.startswith((_PERSONA, _PARTNERS_PERSONA))
        if not number.isdecimal() or not (others or is_persona or self.reading.allows_open_end):
            expected = "a number, then a persona line or a turn, a tab and its reply"
            return _Line(starts_episode=number == "1", error=RowError(f"expected {expected}, found {excerpt(line)}."))
        return _Line(text, others[0] if others else None, len(others) > 2, starts_episode=number == "1")

    @classmethod
    def conversation_lines(cls, conversations: Iterable[Conversation]) -> Iterator[str]:
        for conversation in conversations:
            lines = [f"{_PERSONA} {_escaped(item)}" for item in conversation.background()]
            lines += [
                f"{_escaped(said or _SILENCE)}\t{_escaped(turn.content)}" for said, turn in conversation.exchanges()
            ]
            yield from (f"{number} {line}" for number, line in enumerate(lines, 1))
