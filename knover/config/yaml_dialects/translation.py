"""Walking a YAML file with a table of fates."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from knover.common.errors import Findings, excerpt, nearest
from knover.common.paths import locate
from knover.config.model_config import KEYS
from knover.config.options import INACTIVE_NAMES, LIST_SEPARATORS, SPECS_BY_ANY_NAME
from knover.config.schema import Spec, as_text
from knover.config.settings import InlineArchitecture, Setting
from knover.config.yaml_dialects.document import Node
from knover.config.yaml_dialects.fates import (
    NOT_APPLICABLE,
    REFUSED,
    Fate,
    joined,
    key,
    not_applicable,
    option,
    text,
)

_MOST_HINTS = 30
_DATA_FILE = re.compile(r"(?!dataset_info|readme|license).*\.(jsonl?|[ct]sv|txt)(\.gz)?", re.IGNORECASE)
_SPLITS = ("train", "validation", "valid", "dev", "eval", "test")


def own_fates() -> dict[str, Fate]:
    """What becomes of our own names, in every dialect. A plugin may have added options."""
    return {
        **{
            name: option(spec.name, convert=joined(LIST_SEPARATORS[name]) if name in LIST_SEPARATORS else text)
            for name, spec in SPECS_BY_ANY_NAME.items()
        },
        **{name: not_applicable(reason) for name, reason in INACTIVE_NAMES.items()},
        **{f"architecture.{name}": key(name) for name in KEYS},
        "yaml_config": Fate(REFUSED, "one YAML file cannot include another"),
        "plugins": Fate(REFUSED, "a YAML file never runs code; name plugins after the file, or in a conf"),
        "job_script": Fate(REFUSED, "in a YAML file, run_mode picks the job"),
    }


class Translation:
    def __init__(
        self, path: Path, folders: Sequence[Path], dialect: str, fates: Mapping[str, Fate], findings: Findings
    ) -> None:
        self.path = path
        self.folders = folders
        self.dialect = dialect
        self.has_problems = False
        self.idle_keys: tuple[str, ...] = ()
        """The starts of the keys that this job has no use for, and so does not refuse."""
        self.nodes: dict[str, Node] = {}
        """The keys that have a value, by their whole names."""
        self.architecture_defaults: dict[str, Any] = {}
        self._fates = {**own_fates(), **fates}
        self._foreign = set(fates)
        self._sections = {name[:end] for name in self._fates for end in range(len(name)) if name[end] == "."}
        self._findings = findings
        self._settings: dict[str, Setting] = {}
        self._own_settings: dict[str, Setting] = {}
        self._keys: dict[str, Setting] = {}
        self._outcomes: dict[tuple[int, str], list[str]] = defaultdict(list)
        self._skipped: dict[str, list[str]] = defaultdict(list)
        self._unknown = 0

    @property
    def settings(self) -> list[Setting]:
        """Our own names can stand in any dialect, and win."""
        return list((self._settings | self._own_settings).values())

    @property
    def architecture(self) -> InlineArchitecture | None:
        return InlineArchitecture(str(self.path), self._keys, self.architecture_defaults) if self._keys else None

    @property
    def outcomes(self) -> list[tuple[str, str]]:
        return [
            (f"line {line}, {name}", ", ".join(dict.fromkeys(made)) or "honoured")
            for (line, name), made in sorted(self._outcomes.items())
        ]

    def read(self, name: str, node: Node) -> None:
        """Give this key, or each key below it, its fate."""
        fate = self._fates.get(name)
        if name in self._sections and (node.children or not fate):
            if node.value and not node.children:
                self.problem(name, "expected keys below it. Check the indentation.", node)
            for child in node.keys_below(name):
                self.read(*child)
        elif not fate:
            self._warn_of(name, node)
        elif not node.value:
            self._outcomes[node.line, name].append("unset")
        else:
            self.nodes[name] = node
            self._meet(name, node, fate)

    def _meet(self, name: str, node: Node, fate: Fate) -> None:
        self._outcomes.setdefault((node.line, name), [])
        if fate.kind == NOT_APPLICABLE:
            self.skip(name, fate.explanation)
        elif fate.kind == REFUSED and fate.is_off(node):
            self._outcomes[node.line, name].append("asks for nothing")
        elif fate.kind == REFUSED:
            other = f", or set it to {fate.off_values[0]}" if fate.off_values not in ((), ("false",)) else ""
            self.problem(name, f"refused, because {fate.explanation}. Remove it{other}.")
        with self.reading(name):
            for target, convert in fate.options.items():
                (self.set_key if fate.is_architecture else self.set)(target, convert(node), name)

    def _warn_of(self, name: str, node: Node) -> None:
        self._unknown += 1
        hint = ""
        if self._unknown <= _MOST_HINTS:
            section, _, last = name.rpartition(".")
            siblings = [
                known.rpartition(".")[2]
                for known in (*self._fates, *self._sections)
                if known.rpartition(".")[0] == section
            ]
            elsewhere = next((known for known in self._fates if known.endswith(f".{last}")), None)
            hint = f" Did you mean {elsewhere}?" if elsewhere else _close_to(last[:100], siblings, section)
        self._outcomes[node.line, name].append("unknown")
        self._findings.warnings.append(
            f"{self.path}, line {node.line}: {excerpt(name, 100)} is not a known key, and has no effect.{hint}"
        )

    def finish(self) -> None:
        notes = self._findings.notes
        notes.append(f"{self.path} is read as {self.dialect} YAML. dry_run=true shows what became of each key.")
        self._findings.note_unused(self._skipped)

    def origin(self, name: str, node: Node | None = None) -> str:
        return f"{self.path}, line {(node or self.nodes[name]).line}, {name}"

    def problem(self, name: str, message: str, node: Node | None = None) -> None:
        if name.startswith(self.idle_keys):
            self.skip(name, "only training reads it")
            return
        self.has_problems = True
        self._findings.problems.append(f"{self.origin(name, node)}: {message}")

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """A ValueError in the block is a problem with this key."""
        try:
            yield
        except ValueError as error:
            self.problem(name, str(error))

    def skip(self, name: str, reason: str) -> None:
        if name in self.nodes:
            self._skipped[reason].append(name)
            self._outcomes[self.nodes[name].line, name] = [f"not applicable: {reason}"]

    def first(self, *names: str) -> str | None:
        """Of keys that say the same, the first that is given. It overrides the others."""
        given = [name for name in names if name in self.nodes]
        for name in given[1:]:
            if self.nodes[name].plain() != self.nodes[given[0]].plain():
                self.skip(name, f"{given[0]} wins")
        return given[0] if given else None

    def get(self, name: str | None, default: Any) -> Any:
        """A key's value, of the type of `default`."""
        if name is not None and name in self.nodes:
            with self.reading(name):
                return Spec("", kind=type(default)).parse(self.nodes[name].text)
        return default

    def copy(self, target: str, *names: str) -> None:
        if name := self.first(*names):
            self.set(target, self.get(name, ""), name)

    def set(self, target: str, value: object, name: str, is_implied: bool = False) -> None:
        settings = self._settings if name in self._foreign else self._own_settings
        other = settings.get(target)
        if settings is self._own_settings and other and other.text != as_text(value):
            self.problem(name, f"it is one option with {other.origin}, which has another value. Keep one.")
        settings[target] = Setting(target, as_text(value), self.origin(name), is_implied)
        self._note(name, target, value)

    def set_key(self, target: str, value: object, name: str) -> None:
        if name in self._foreign and f"architecture.{target}" in self.nodes:
            self.skip(name, f"architecture.{target} wins")
            return
        with self.reading(name):
            other, parsed = self._keys.get(target), as_text(KEYS[target].parse(value))
            other_name = other.origin.rpartition(", ")[2] if other else ""
            if other and name not in self._foreign:
                self.skip(other_name, f"{name} wins")
            elif other and other.text != parsed and self._fates[name] is self._fates[other_name]:
                self.problem(name, f"it is one key with {other.origin}, which has another value. Keep one.")
            self._keys[target] = Setting(target, parsed, self.origin(name))
        self._note(name, target, value)

    def default(self, **values: object) -> None:
        """Where the other trainer's default is not ours."""
        for target, value in values.items():
            self._settings.setdefault(target, Setting(target, as_text(value), f"the default of {self.dialect}", True))

    def set_length(self, name: str) -> None:
        """One length for a whole sequence becomes our two budgets."""
        length = self.get(name, 0)
        self.set("max_src_len", length - length // 2, name)
        self.set("max_tgt_len", length // 2, name)
        self.set("max_knowledge_len", 0, name)

    def files(self, value: str, *splits: str) -> list[str]:
        """A folder stands for its data files; if their names tell splits apart, for those of the first that it has."""
        path = locate(value, self.folders)
        found = (
            [file for file in sorted(path.glob("[!.]*")) if _DATA_FILE.fullmatch(file.name)] if path.is_dir() else []
        )
        named = {file: set(re.split("[^a-z]+", file.name.lower())) for file in found}
        if any(words & {*splits, *_SPLITS} for words in named.values()):
            found = next(filter(None, ([file for file in found if split in named[file]] for split in splits)), [])
        return list(map(str, found)) or [value]

    def drop_keys(self, is_dropped: Callable[[str], bool], reason: str) -> None:
        """Of the architecture, by our names."""
        for target in list(filter(is_dropped, self._keys)):
            self.skip(self._keys.pop(target).origin.rpartition(", ")[2], reason)

    def key_text(self, target: str) -> str:
        return self._keys[target].text if target in self._keys else ""

    def _note(self, name: str, target: str, value: object) -> None:
        is_secret = target in SPECS_BY_ANY_NAME and SPECS_BY_ANY_NAME[target].is_secret
        shown = "(hidden)" if is_secret else as_text(value).replace("\n", " ")
        self._outcomes[self.nodes[name].line, name].append(f"{target}={shown}")


def _close_to(name: str, siblings: Sequence[str], section: str) -> str:
    match = nearest(name, siblings, cutoff=0.78)
    return f" Did you mean {f'{section}.{match}'.lstrip('.')}?" if match else ""
