"""ParlAI's text format, and ConvAI2's numbered lines."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from knover.common.errors import excerpt
from knover.data.dialogue import RowError, Turn
from knover.data.formats.conversation import Conversation, ConversationFormat

_PERSONA, _PARTNERS_PERSONA, _SILENCE = "your persona:", "partner's persona:", "__SILENCE__"
_ESCAPES = {"\\n": "\n", "\\t": "\t", "__PIPE__": "|"}
_ESCAPE = re.compile("|".join(map(re.escape, _ESCAPES)))


class _Line(NamedTuple):
    text: str = ""
    labels: str | None = None
    has_candidates: bool = False
    starts_episode: bool = False
    ends_episode: bool = False
    error: RowError | None = None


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
                    conversation.persona += (Turn(part.removeprefix(_PERSONA).strip()),)
                elif part.startswith(_PARTNERS_PERSONA):
                    self.remarks["lines of the partner's persona are left out"] += 1
                elif part != _SILENCE:
                    said.append(part)
            if said:
                self.say(conversation, "\n".join(said), is_assistant=False)
            if line.labels is not None:
                reply, *others = line.labels.split("|")
                self.say(conversation, _unescaped(reply), is_assistant=True)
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
        self.count_unused(fields, "id", "text", "labels", "eval_labels", "label_candidates", "episode_done")
        return _Line(
            fields["text"],
            fields.get("labels", fields.get("eval_labels")),
            "label_candidates" in fields,
            ends_episode=ends,
        )

    @classmethod
    def conversation_lines(cls, conversations: Iterable[Conversation]) -> Iterator[str]:
        for conversation in conversations:
            persona = "".join(f"{_PERSONA} {item}\n" for item in conversation.background())
            pairs = list(conversation.exchanges())
            for index, (said, turn) in enumerate(pairs):
                text = _escaped(persona * (index == 0) + (said or _SILENCE))
                yield f"text:{text}\tlabels:{_escaped(turn.text)}" + "\tepisode_done:True" * (index == len(pairs) - 1)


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
            lines += [f"{_escaped(said or _SILENCE)}\t{_escaped(turn.text)}" for said, turn in conversation.exchanges()]
            yield from (f"{number} {line}" for number, line in enumerate(lines, 1))
