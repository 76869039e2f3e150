"""A chat template, run in a sandbox: it arrives with a download, and is a program."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

from knover.data.dialogue import RowError
from knover.data.message import ASSISTANT, SYSTEM, Message

# For a model without a template. Exported models carry it, so that transformers builds the same input.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{{ message.content + '\\n\\n' }}"
    "{% elif message.role == 'user' %}{{ 'User: ' + message.content + '\\n' }}"
    "{% else %}{{ 'Assistant: ' + message.content + eos_token + '\\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}"
)
PLAIN_NEXT_TURN = "\nUser:"

# Unicode sets these two aside for a program's own use. They show where the template puts each text.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_MARK = re.compile(f"[{_OPEN}{_CLOSE}]")
_MARKED_TEXT = re.compile(rf"{_OPEN}(\d+){_OPEN}([^{_OPEN}{_CLOSE}]*){_CLOSE}")
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_END_OF_THOUGHT = "</think>"
_MOST_ADDED_CHARACTERS = 1_000_000
_MOST_LOOP_STEPS = 100_000


class Rendered(NamedTuple):
    text: str
    spans: list[range]
    """Where each message's own text is."""


class EncodedChat(NamedTuple):
    ids: list[int]
    spans: list[range]
    """Which tokens hold each message's own text."""


class TemplateRefusal(RowError):
    """The template does not accept these turns."""


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        from jinja2.sandbox import ImmutableSandboxedEnvironment  # slow to import, and Knover's models do without

        self.source = source
        self._loop_steps = 0
        # The settings and helpers that templates are written against.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.intercepted_binops = frozenset({"*", "**"})
        environment.binop_table.update({"*": _bounded_product, "**": lambda *_: _refuse("it raises to a power")})
        environment.filters["tojson"] = lambda value, **settings: json.dumps(
            value, **{"ensure_ascii": False} | settings
        )
        environment.globals.update(special_tokens, raise_exception=_refuse, range=self._bounded_range)
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._template = environment.from_string(
                _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
            )
        except Exception as error:
            raise RowError(f"the chat template is not valid: {error}.") from None

    def render(self, messages: Sequence[Message], for_reply: bool) -> Rendered:
        texts = [_MARK.sub("\ufffd", message.content.strip()) for message in messages]
        try:
            return self._render(messages, texts, for_reply)
        except TemplateRefusal:
            # A reasoning model's template drops the thoughts of earlier replies, and our marks with them.
            if not any(_END_OF_THOUGHT in text for text in texts[:-1]):
                raise
            unmarked = [{"role": message.role, "content": text} for message, text in zip(messages, texts, strict=True)]
            wanted = self._run(unmarked, for_reply, limit=sum(map(len, texts)) + _MOST_ADDED_CHARACTERS)
            for trimmed in ("", "\n", None):  # what it may also strip from the answer
                answers = [text.rpartition(_END_OF_THOUGHT)[2].lstrip(trimmed) for text in texts[:-1]]
                earlier = [
                    answer if message.role == ASSISTANT else text
                    for message, text, answer in zip(messages, texts, answers, strict=False)
                ]
                if (rendered := self._render(messages, [*earlier, texts[-1]], for_reply)).text == wanted:
                    return rendered
            raise

    def _render(self, messages: Sequence[Message], texts: list[str], for_reply: bool) -> Rendered:
        marked = [
            {"role": message.role, "content": f"{_OPEN}{index}{_OPEN}{text}{_CLOSE}"}
            for index, (message, text) in enumerate(zip(messages, texts, strict=True))
        ]
        output = self._run(marked, for_reply, limit=sum(map(len, texts)) + _MOST_ADDED_CHARACTERS)
        between, *found = _MARKED_TEXT.split(output)
        plain, spans = between, {}
        for index, text, between in zip(found[::3], found[1::3], found[2::3], strict=True):
            spans[int(index)] = range(len(plain), len(plain) + len(text))
            plain += text + between
        # Some templates put the system text into the last turn if that is the user's, and else leave it out.
        needed = {index for index, message in enumerate(messages) if for_reply or message.role != SYSTEM}
        if _MARK.search(plain) or not needed <= set(spans) or len(found) != 3 * len(spans):
            raise TemplateRefusal(
                "the chat template drops or repeats a turn, or a part of one, such as the system turn."
            )
        return Rendered(plain, [spans.get(index, range(0)) for index in range(len(messages))])

    def _run(self, messages: list[dict[str, str]], for_reply: bool, limit: int) -> str:
        self._loop_steps = 0
        parts, size = [], 0
        try:
            for part in self._template.generate(
                messages=messages, add_generation_prompt=for_reply, tools=None, documents=None
            ):
                parts.append(part)
                if (size := size + len(part)) > limit:
                    _refuse("its output is too long")
        except TemplateRefusal:
            raise
        except Exception as error:  # whatever it is, the template did it
            raise RowError(f"the chat template failed: {error}.") from None
        return "".join(parts)

    def _bounded_range(self, *bounds: int) -> range:
        steps = range(*bounds)
        self._loop_steps += len(steps) + 1
        return steps if self._loop_steps <= _MOST_LOOP_STEPS else _refuse("it loops too long")


def _bounded_product(left: Any, right: Any) -> Any:
    sizes = [abs(operand) if isinstance(operand, int | float) else len(operand) for operand in (left, right)]
    return left * right if sizes[0] * sizes[1] <= _MOST_ADDED_CHARACTERS else _refuse("it multiplies too much")


def _refuse(reason: str) -> NoReturn:
    raise TemplateRefusal(f"the chat template refuses these turns: {reason}.")
