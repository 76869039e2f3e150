"""Chats as lines of a messages file, which trains directly."""

import json
from collections.abc import Mapping, Sequence

from knover.data.conversation import Conversation
from knover.data.dialogue import Source, knowledge_text
from knover.data.formats.json_chats import MessagesFormat
from knover.data.live import persona_items
from knover.data.message import ASSISTANT, USER, messages_of_texts


def messages_line(
    turns: Sequence[str],
    assistant_is_last: bool,
    system: str,
    persona: str,
    sources: Mapping[int, Sequence[Source]] | None = None,
) -> str:
    """`sources` are by the index of a reply in `turns`. Their passages become that reply's knowledge."""
    messages = messages_of_texts(turns, last_role=ASSISTANT if assistant_is_last else USER)
    (line,) = MessagesFormat.conversation_lines([Conversation(list(messages), system, persona_items(persona) or ())])
    if not sources:
        return line
    record = json.loads(line)
    written = record["messages"][-len(turns) :]
    for index, own in sources.items():
        if own:
            written[index]["knowledge"] = [knowledge_text(source["title"], source["text"]) for source in own]
        written[index]["sources"] = list(own)
    return json.dumps(record, ensure_ascii=False)
