"""Small conversations in a short notation, for the tests of reading."""

import json

from knover.data.formats.base import Reading
from knover.data.formats.conversation import conversations_of
from knover.data.rows import RowReader
from tests.support import write


def user(text, **fields):
    return {"role": "user", "content": text, **fields}


def bot(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def system(text):
    return {"role": "system", "content": text}


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def read(folder, content, name="data", **reading):
    """The rows, and the warnings as one text. `content` is a file's text, or its one record."""
    path = write(folder / name, content if isinstance(content, str) else lines(content))
    reader = RowReader([path], Reading(**reading))
    return list(reader.read(lambda _, row: row)), "\n".join(reader.remarks.sentences(warnings=True).values())


def notation(rows):
    """S, U, A and T are the roles, and a speaker without one is -. A0 is context only. A semicolon ends a dialogue."""

    def turn(message, has_roles):
        role = message.role[0].upper() if has_roles else "-"
        return f"{role}{'' if message.is_learnt else 0}:{message.content}"

    return "; ".join(
        " ".join([f"S:{chat.system}"] * bool(chat.system) + [turn(item, chat.has_roles) for item in chat.messages])
        for chat in conversations_of(rows)
    )
