"""Tables of named classes. A class is imported only when it is used, so a conf is checked before Paddle loads."""

import dataclasses
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from knover.common.errors import UserError, did_you_mean

Class = TypeVar("Class", bound=type)


@dataclass(frozen=True, kw_only=True)
class Entry:
    """What is known about a class without importing it."""

    name: str
    implementation: str
    """Where the class is, as `module:name`."""
    bases: tuple[str, ...] = ()
    """The names of the registered classes that it derives from."""

    def inherited(self) -> "Entry":
        """The entry that a plugin's subclass starts from."""
        return self

    def with_details(self, details: Mapping[str, Any]) -> "Entry":
        """This entry, changed by the keywords of a plugin's `register` call."""
        return dataclasses.replace(self, **details)


E = TypeVar("E", bound=Entry)


class Registry(Mapping[str, E]):
    def __init__(self, *entries: E) -> None:
        self._entries = {entry.name: entry for entry in entries}
        self._plugin_classes: dict[str, type] = {}

    def __getitem__(self, name: str) -> E:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, entry: E) -> None:
        self._entries[entry.name] = entry

    def is_plugin(self, name: str) -> bool:
        return name in self._plugin_classes

    def load(self, name: str) -> Any:
        if name in self._plugin_classes:
            return self._plugin_classes[name]
        return pkgutil.resolve_name(self[name].implementation)

    def register(self, name: str, **details: Any) -> Callable[[Class], Class]:
        """A decorator for a plugin's class. It takes over the entry of its base class, changed by `details`."""

        def decorate(cls: Class) -> Class:
            if name in self and not self[name].implementation.startswith(f"{cls.__module__}:"):
                raise UserError(f"{cls.__module__} registers {name}, which is taken. Choose another name.")
            names_by_place = {entry.implementation: entry.name for entry in self.values()}
            bases = [names_by_place[place] for place in map(_place_of, cls.__mro__[1:]) if place in names_by_place]
            if not bases:
                raise UserError(f"{cls.__module__} registers {name}, which must derive from one of {', '.join(self)}.")
            entry = self[bases[0]].inherited()
            known = [field.name for field in dataclasses.fields(entry)]
            for keyword in details:
                if keyword not in known:
                    raise UserError(
                        f"{cls.__module__} registers {name} with the unknown keyword {keyword}."
                        + (did_you_mean(keyword, known) or " Remove it.")
                    )
            own: Any = entry.with_details(details)
            self.add(dataclasses.replace(own, name=name, implementation=_place_of(cls), bases=tuple(bases)))
            self._plugin_classes[name] = cls
            return cls

        return decorate


def _place_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


# knover/tasks/table.py fills the first two.
MODELS: Registry[Any] = Registry()
TASKS: Registry[Any] = Registry()
TOKENIZERS = Registry(
    Entry(name="HuggingFaceTokenizer", implementation="knover.data.tokenizers.hugging_face:HuggingFaceTokenizer"),
    Entry(name="SentencePieceTokenizer", implementation="knover.data.tokenizers.sentence_piece:SentencePieceTokenizer"),
    Entry(
        name="JiebaTokenizer",
        implementation="knover.data.tokenizers.segmented:JiebaTokenizer",
        bases=("SentencePieceTokenizer",),
    ),
)
DATA_FORMATS = Registry(
    *(
        Entry(name=name, implementation=f"knover.data.formats.{place}")
        for name, place in {
            "alpaca": "json_chats:AlpacaFormat",
            "convai2": "parlai:ConvAI2Format",
            "csv": "tsv:CsvFormat",
            "dailydialog": "dailydialog:DailyDialogFormat",
            "messages": "json_chats:MessagesFormat",
            "numerical": "numerical:NumericalFormat",
            "parlai": "parlai:ParlaiFormat",
            "raw": "tsv:TableFormat",
            "sharegpt": "json_chats:ShareGptFormat",
            "tokenized": "tsv:TokenizedFormat",
            "tsv": "tsv:TableFormat",
            "turns": "dailydialog:TurnsFormat",
        }.items()
    )
)
