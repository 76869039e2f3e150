"""Running a chat template safely: it arrives with a download, and it is a program."""

import json
import re
from collections.abc import Mapping
from datetime import date
from typing import Any, NoReturn

from knover.data.dialogue import RowError

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_MOST_ADDED_CHARACTERS = 1_000_000
_MOST_LOOP_STEPS = 100_000
_DICT_ATTRIBUTES = frozenset(dir(dict))
HELPERS = ("raise_exception", "range", "strftime_now")


class TemplateRefusal(RowError):
    """The template does not accept these turns."""


class Sandbox:
    """One compiled template, with the settings and the helpers that transformers gives to templates."""

    def __init__(self, source: str, variables: Mapping[str, Any], today: date) -> None:
        from jinja2.sandbox import ImmutableSandboxedEnvironment  # slow to import, and Knover's models do without

        class Environment(ImmutableSandboxedEnvironment):
            def getattr(self, obj: Any, attribute: str) -> Any:
                # Templates mostly read `message.role`. Jinja would first raise and catch an AttributeError.
                if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
                    return obj[attribute]
                return super().getattr(obj, attribute)

        self._loop_steps = 0
        environment = Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        environment.intercepted_binops = frozenset({"*", "**"})
        environment.binop_table.update({"*": _bounded_product, "**": lambda *_: _refuse("it raises to a power")})
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            variables, raise_exception=_refuse, range=self._bounded_range, strftime_now=today.strftime
        )
        # {% generation %} marks the assistant's text for transformers, and writes nothing itself.
        source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
        try:
            self._template = environment.from_string(source)
        except Exception as error:
            raise RowError(f"the chat template is not valid: {error}.") from None

    def run(self, input_size: int, **variables: Any) -> str:
        """`input_size` is the number of characters in the variables, which bounds the output. Raises RowError."""
        self._loop_steps = 0
        limit = 10 * input_size + _MOST_ADDED_CHARACTERS
        parts, size = [], 0
        try:
            for part in self._template.generate(**variables):
                parts.append(part)
                size += len(part)
                if size > limit:
                    _refuse("its output is too long")
        except TemplateRefusal:
            raise
        except Exception as error:  # whatever it is, the template did it
            raise RowError(f"the chat template failed: {error}.") from None
        return "".join(parts)

    def _bounded_range(self, *bounds: int) -> range:
        steps = range(*bounds)
        self._loop_steps += len(steps) + 1
        if self._loop_steps > _MOST_LOOP_STEPS:
            _refuse("it loops too long")
        return steps


def _to_json(value: Any, ensure_ascii: bool = False, **settings: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **settings)


def _bounded_product(left: Any, right: Any) -> Any:
    sizes = [abs(operand) if isinstance(operand, int | float) else len(operand) for operand in (left, right)]
    if sizes[0] * sizes[1] > _MOST_ADDED_CHARACTERS:
        _refuse("it multiplies too much")
    return left * right


def _refuse(reason: str) -> NoReturn:
    raise TemplateRefusal(f"the chat template refuses these turns: {reason.rstrip('.')}.")
