"""Names for models, tasks, tokenizers and data formats."""

import ast
import importlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from knover.common.errors import UserError

T = TypeVar("T")


class _Entry(NamedTuple):
    module: str
    facts: dict[str, Any]


class Registry(Generic[T]):
    """The classes in one package that carry `@VARIABLE.register("Name", fact=literal, ...)`.

    Names and facts are read from the source, not by importing it: a conf has to be checked
    against them before Paddle loads.
    """

    def __init__(self, variable: str, package: str) -> None:
        self._decorator = f"{variable}.register"
        self._package = package
        self._registered: dict[str, T] = {}

    def register(self, name: str, **facts: Any) -> Callable[[Any], Any]:
        def decorate(implementation: T) -> T:
            if not implementation.__module__.startswith(f"{self._package}."):
                if name in self._entries and self._entries[name].module != implementation.__module__:
                    raise UserError(
                        f"{implementation.__module__} registers {name}, which is taken. Choose another name."
                    )
                self._entries[name] = _Entry(implementation.__module__, self._inherited(implementation) | facts)
            self._registered[name] = implementation
            return implementation

        return decorate

    def _inherited(self, implementation: Any) -> dict[str, Any]:
        """A user's subclass has its base's facts, but the ONNX graph knows nothing of what it changes."""
        bases = [name for base in implementation.__mro__ for name, known in self._registered.items() if known is base]
        facts = {fact: value for fact, value in self.facts(bases[0]).items() if fact != "onnx_work"} if bases else {}
        return facts | {"bases": bases}

    def names(self) -> list[str]:
        return sorted(self._entries)

    def facts(self, name: str) -> dict[str, Any]:
        return self._entries[name].facts

    def load(self, name: str) -> T:
        if name not in self._registered:
            importlib.import_module(self._entries[name].module)
        return self._registered[name]

    @cached_property
    def _entries(self) -> dict[str, _Entry]:
        entries = {}
        folder = Path(__file__).parents[2].joinpath(*self._package.split("."))
        for path in sorted(folder.glob("[a-z]*.py")):
            source = path.read_text(encoding="utf-8")
            if self._decorator not in source:
                continue
            for statement in ast.parse(source).body:
                for call in getattr(statement, "decorator_list", ()):
                    if isinstance(call, ast.Call) and ast.unparse(call.func) == self._decorator:
                        facts = {str(fact.arg): ast.literal_eval(fact.value) for fact in call.keywords}
                        entries[ast.literal_eval(call.args[0])] = _Entry(f"{self._package}.{path.stem}", facts)
        return entries


MODELS: Registry[Any] = Registry("MODELS", "knover.models")
TASKS: Registry[Any] = Registry("TASKS", "knover.tasks")
TOKENIZERS: Registry[Any] = Registry("TOKENIZERS", "knover.data.tokenizers")
DATA_FORMATS: Registry[Any] = Registry("DATA_FORMATS", "knover.data.formats")
