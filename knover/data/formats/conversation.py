"""Formats that hold whole conversations, and the one rule that turns a conversation into rows."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from knover.common.errors import Findings, excerpt
from knover.data.dialogue import Dialogue, RowError, Turn
from knover.data.formats.base import DataFormat

_MOST_REMARKS = 30


class Speech(NamedTuple):
    turn: Turn
    is_assistant: bool


@dataclass
class Conversation:
    """The two speakers alternate."""

    speeches: list[Speech] = field(default_factory=list)
    system: str = ""
    persona: tuple[Turn, ...] = ()

    def exchanges(self) -> Iterator[tuple[str, Turn]]:
        """Each of the assistant's turns, after what the user said, for formats that hold pairs."""
        said = ""
        for turn, is_assistant in self.speeches:
            if is_assistant:
                yield said, turn
            said = turn.text

    def background(self) -> list[str]:
        return [item.text for item in Dialogue((), None, self.persona, system=self.system).background()]


class ConversationFormat(DataFormat[Dialogue]):
    has_roles = True

    @abstractmethod
    def conversations(self) -> Iterator[tuple[int, Conversation | RowError]]:
        """Each with the line that it starts on."""

    @classmethod
    @abstractmethod
    def conversation_lines(cls, conversations: Iterable[Conversation]) -> Iterator[str]: ...

    def say(self, conversation: Conversation, text: str, is_assistant: bool, is_learnt: bool = True) -> None:
        """Add a turn. An empty one is left out, and a speaker's turns in a row become one."""
        speeches, text = conversation.speeches, text.strip()
        if not text:
            self.remarks["empty turns are left out"] += 1
            return
        if speeches and speeches[-1].is_assistant == is_assistant:
            self.remarks["turns are joined to the same speaker's turn before them"] += 1
            before = speeches.pop().turn
            text, is_learnt = f"{before.text}\n{text}", is_learnt and before.is_learnt
        speeches.append(Speech(Turn(text, is_learnt=is_learnt), is_assistant))

    def count_unused(self, content: Mapping[str, object], *used: str) -> None:
        for key, value in content.items():
            if key not in used and value not in (None, "", [], {}):
                remark = f"values of the key {excerpt(key, 30)} are not used"
                is_named = remark in self.remarks or len(self.remarks) < _MOST_REMARKS
                self.remarks[remark if is_named else "values of other keys are not used"] += 1

    def inspect(self, findings: Findings) -> set[str]:
        return {"src", "tgt"}

    def rows(self) -> Iterator[tuple[int, Dialogue | RowError]]:
        for line, conversation in self.conversations():
            self.conversations_read += 1
            for row in [conversation] if isinstance(conversation, RowError) else self._rows_of(conversation):
                yield line, row

    def parse(self, row: Dialogue) -> Dialogue:
        return row

    @classmethod
    def lines(cls, rows: Sequence[Dialogue]) -> Iterator[str]:
        return cls.conversation_lines(conversations_of(rows))

    def _rows_of(self, conversation: Conversation) -> Iterator[Dialogue]:
        reading, speeches = self.reading, conversation.speeches
        turns = tuple(speech.turn for speech in speeches)
        takes_all = reading.reply_turns == "all" or (reading.reply_turns == "auto" and not self.has_roles)
        replies = [
            index
            for index, (turn, is_assistant) in enumerate(speeches)
            if index and turn.is_learnt and (is_assistant or takes_all)
        ]

        def row(index: int) -> Dialogue:
            reply = turns[index] if index < len(turns) else None
            return Dialogue(turns[:index], reply, conversation.persona or None, system=conversation.system)

        # A row stands for the earlier replies that it teaches, as far back as they and their questions fit.
        if reading.turns_kept:
            pending, replies = replies, []
            while pending:
                last = pending.pop()
                first_kept = last - reading.turns_kept(row(last))
                stride = 1 if reading.learns_both_speakers else 2
                pending = [index for index in pending if index <= first_kept or (last - index) % stride]
                replies.insert(0, last)
        if speeches and speeches[0].is_assistant and self.has_roles:
            self.remarks["opening turns of the assistant answer nothing, and are context only"] += 1
        has_open_end = bool(speeches) and not speeches[-1].is_assistant
        if has_open_end and reading.allows_open_end and (self.has_roles or not takes_all):
            replies.append(len(turns))
        elif has_open_end and not takes_all:
            self.remarks["last turns of the user have no reply, and are left out"] += 1
        if not replies:
            self.remarks["conversations have no reply to learn"] += 1
        return map(row, replies)


def conversations_of(rows: Iterable[Dialogue]) -> Iterator[Conversation]:
    """Rows that each carry on from the one before become one conversation, whose first reply is the assistant's."""
    run: list[Dialogue] = []
    for row in rows:
        if run and not _carries_on(run[-1], row):
            yield _conversation(run)
            run = []
        run.append(row)
    if run:
        yield _conversation(run)


def _carries_on(before: Dialogue, row: Dialogue) -> bool:
    size = len(before.context) + 1
    return row.context[:size] == (*before.context, before.reply) and row.background() == before.background()


def _conversation(run: Sequence[Dialogue]) -> Conversation:
    last, replies = run[-1], {len(row.context) for row in run}
    speeches = []
    for index, turn in enumerate((*last.context, last.reply) if last.reply else last.context):
        is_assistant = (index - len(run[0].context)) % 2 == 0
        speeches.append(
            Speech(turn._replace(is_learnt=not is_assistant or not index or index in replies), is_assistant)
        )
    return Conversation(speeches, last.system, tuple(item for item in last.knowledge or () if item.text))
