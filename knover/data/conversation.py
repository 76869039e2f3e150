"""A whole conversation, as a file or a request holds it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from knover.data.dialogue import Dialogue, knowledge_items
from knover.data.message import ASSISTANT, SYSTEM, TOOL, USER, Message, trim
from knover.data.remarks import Remarks

# What a conversation may hold, and a model may be unable to take. Messages to the user quote these.
TOOL_DEFINITIONS = "tool definitions"
TOOL_CALLS = "a tool call"
TOOL_RESULTS = "a tool's result"
MEDIA = "an image or other media"
REASONING = "reasoning"
THOUGHT_IN_TEXT = "a <think> block"
EVERYTHING_BUT_MEDIA = frozenset({TOOL_DEFINITIONS, TOOL_CALLS, TOOL_RESULTS, REASONING, THOUGHT_IN_TEXT})


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)
    system: str = ""
    knowledge: tuple[Message, ...] = ()
    tools: str = ""
    has_roles: bool = True
    """False where the data does not say who the assistant is. The first speaker then has the role user."""
    fields: Mapping[str, str] = field(default_factory=dict)
    references: tuple[str, ...] = ()
    """Other good replies in the place of the last message."""
    learns_references: bool = False
    """Otherwise they serve only to score a model's reply."""
    bad_replies: tuple[str, ...] = ()
    """Bad replies in the place of the last message."""

    def versions(self) -> Iterator["Conversation"]:
        """A conversation for each listed reply that can be learnt from, labelled good or bad. This one is the first."""
        good = self.references if self.learns_references else ()
        if not (good or self.bad_replies) or not self.messages:
            yield self
            return
        *context, last = self.messages
        plain = replace(self, references=(), bad_replies=())
        if self.has_roles and last.role != ASSISTANT:  # it has no good reply, and the bad ones answer its last message
            yield plain
            context, last = self.messages, Message(ASSISTANT, "")
        else:
            if self.bad_replies and last.label is None:
                last = last._replace(label=True)
            yield replace(plain, messages=[*context, last], references=() if good else self.references)
        # The first version teaches the earlier turns.
        context = [message._replace(weight=0.0, label=None, rejected=()) for message in context]
        others = [Message(last.role, text, label=True if self.bad_replies else None) for text in good]
        others += [Message(last.role, text, weight=0.0, label=False) for text in self.bad_replies]
        for reply in others:
            yield replace(plain, messages=[*context, reply._replace(knowledge=last.knowledge)])

    def add(self, message: Message, remarks: Remarks) -> None:
        """Append a message. An empty one is left out, and one speaker's messages in a row become one."""
        if (content := trim(message.content)) != message.content:
            message = message._replace(content=content)
        last = self.messages[-1] if self.messages else None
        if not (content or message.tool_calls or message.reasoning or message.has_media or message.role == TOOL):
            remarks["empty turns are left out"] += 1
        elif message.role == SYSTEM and last is None and not message.has_media:
            self.system = _lines(self.system, content)
        elif last is not None and last.role == message.role != TOOL:
            remarks["turns are joined to the same speaker's previous turn"] += 1
            self.messages[-1] = joined(last, message)
        else:
            self.messages.append(message)

    def row(self, context: Sequence[Message], reply: Message | None) -> Dialogue:
        """The reply with everything that it rests on."""
        facts = reply.knowledge if reply else ()
        if self.has_roles:
            for earlier in reversed(context):  # back to the user's turn, past any use of tools
                if earlier.role == ASSISTANT and not earlier.tool_calls:
                    break
                facts = earlier.knowledge + facts
                if earlier.role == USER:
                    break
        knowledge = self.knowledge + knowledge_items(facts) if facts else self.knowledge
        label = None if reply is None or reply.label is None else int(reply.label)
        return Dialogue(context, reply, knowledge or None, label, self.system, 0, self.tools, None, self.fields, self)

    def references_of(self, row: Dialogue) -> tuple[str, ...]:
        """The other good replies for one of this conversation's rows. Only its last row has any."""
        return self.references if len(row.context) == len(self.messages) - 1 else ()

    def exchanges(self) -> Iterator[tuple[str, Message]]:
        """Each of the assistant's messages after what the user said before it, for formats that hold pairs."""
        said = ""
        for message in self.messages:
            if message.role == ASSISTANT:
                yield said, message
                said = ""
            elif message.role == USER:
                said = message.content

    def background(self) -> list[str]:
        """All the lines of system text and all the knowledge, for formats that have one place for them."""
        facts = [item.content for item in Dialogue((), None, self.knowledge, system=self.system).background()]
        for message in self.messages:
            facts += message.knowledge
            if message.role == SYSTEM:
                facts += filter(None, map(str.strip, message.content.split("\n")))
        return facts


def first_unusable(abilities: frozenset[str], tools: str, messages: Sequence[Message]) -> tuple[int, str] | None:
    """The index of the first message that a model with these abilities cannot take, and what it holds."""
    if tools and TOOL_DEFINITIONS not in abilities:
        return 0, TOOL_DEFINITIONS
    for index, message in enumerate(messages):
        if message.has_media and MEDIA not in abilities:
            return index, MEDIA
        if message.tool_calls and TOOL_CALLS not in abilities:
            return index, TOOL_CALLS
        if message.role == TOOL and TOOL_RESULTS not in abilities:
            return index, TOOL_RESULTS
    return None


def _lines(first: str, second: str) -> str:
    return f"{first}\n{second}" if first and second else first or second


def joined(first: Message, second: Message) -> Message:
    """Two messages of one speaker as one, which is learnt only if both are."""
    labels = [label for label in (first.label, second.label) if label is not None]
    return first._replace(
        content=_lines(first.content, second.content),
        weight=min(first.weight, second.weight),
        label=all(labels) if labels else None,
        rejected=first.rejected or second.rejected,
        reasoning=_lines(first.reasoning, second.reasoning),
        tool_calls=first.tool_calls + second.tool_calls,
        knowledge=first.knowledge + second.knowledge,
        has_media=first.has_media or second.has_media,
    )
