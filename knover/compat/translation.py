"""Turning the keys of one YAML file into settings, and recording what became of each."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from knover.common.errors import Findings, excerpt, nearest
from knover.common.paths import locate
from knover.compat.key_rules import (
    NOT_APPLICABLE,
    REFUSED,
    KeyRule,
    config_key,
    joined,
    not_applicable,
    option,
    text,
)
from knover.compat.yaml_file import Node
from knover.config.model_config import KEYS
from knover.config.options import INACTIVE_NAMES, LIST_SEPARATORS, SPECS_BY_ANY_NAME
from knover.config.schema import Spec, as_text
from knover.config.settings import InlineArchitecture, Setting, YamlSettings

_MAX_HINTS = 30
"""Looking for a similar name is slow, so only this many unknown keys get one."""
_DATA_FILE = re.compile(
    r"(?!dataset_info|dataset_dict|state\.json|readme|license).*\.(jsonl?|[ct]sv|txt|parquet|arrow)(\.gz)?",
    re.IGNORECASE,
)
_SPLITS = ("train", "validation", "valid", "dev", "eval", "test")


def _own_rules() -> dict[str, KeyRule]:
    """The rules for our own names, in every dialect. Built for each file, because a plugin may add options."""
    rules = {}
    for name, spec in SPECS_BY_ANY_NAME.items():
        convert = joined(LIST_SEPARATORS[name]) if name in LIST_SEPARATORS else text
        rules[name] = option(spec.name, convert=convert)
    for name, reason in INACTIVE_NAMES.items():
        rules[name] = not_applicable(reason)
    for name in KEYS:
        rules[f"architecture.{name}"] = config_key(name)
    rules["yaml_config"] = KeyRule(REFUSED, "one YAML file cannot include another", remedy="Copy its keys here.")
    rules["plugins"] = KeyRule(
        REFUSED, "a YAML file never runs code", remedy="Name plugins after the file, or in a conf."
    )
    rules["job_script"] = KeyRule(REFUSED, "in a YAML file, run_mode picks the job", remedy="Set run_mode instead.")
    return rules


class Translation:
    """In its methods, `name` is a key's dotted name in the file, and `target` is our option or config key."""

    def __init__(
        self,
        path: Path,
        folders: Sequence[Path],
        dialect: str,
        rules: Mapping[str, KeyRule],
        is_training: bool,
        overridden: Collection[str],
        findings: Findings,
    ) -> None:
        self.path = path
        self.folders = folders
        self.dialect = dialect
        self.is_training = is_training
        self.has_problems = False
        self.unused_prefixes: tuple[str, ...] = ()
        """This job does not read the keys that start so, and therefore does not refuse them."""
        self.nodes: dict[str, Node] = {}
        """The keys that have a value, by their dotted names."""
        self.architecture_defaults: dict[str, Any] = {}
        self._rules = {**_own_rules(), **rules}
        self._dialect_keys = set(rules)
        self._sections = {name[:end] for name in self._rules for end in range(len(name)) if name[end] == "."}
        self._overridden = overridden
        self._findings = findings
        self._dialect_settings: dict[str, Setting] = {}
        self._own_settings: dict[str, Setting] = {}
        self._config_keys: dict[str, Setting] = {}
        self._outcomes: dict[tuple[int, str], list[str]] = defaultdict(list)
        self._skipped: dict[str, list[str]] = defaultdict(list)
        self._num_unknown = 0

    def read(self, name: str, node: Node) -> None:
        """Apply the rule for this key, or for each key below it."""
        rule = self._rule(name)
        if name in self._sections and (node.children or not rule):
            if node.value and not node.children:
                self.problem(name, "expected keys below it. Check the indentation.", node)
            for child_name, child in node.keys_below(name):
                self.read(child_name, child)
        elif not rule:
            self._warn_of_unknown_key(name, node)
        elif not node.value:
            self._outcomes[node.line, name].append("unset")
        else:
            self.nodes[name] = node
            self._apply(rule, name, node)

    def finish(self) -> YamlSettings:
        self.note(f"{self.path} is read as {self.dialect} YAML. dry_run=true shows what became of each key.")
        self._findings.note_unused(self._skipped)
        architecture = None
        if self._config_keys:
            architecture = InlineArchitecture(str(self.path), self._config_keys, self.architecture_defaults)
        outcomes = [
            (f"line {line}, {name}", ", ".join(dict.fromkeys(results)) or "honoured")
            for (line, name), results in sorted(self._outcomes.items())
        ]
        # Our own names can stand in any dialect, and win.
        settings = list((self._dialect_settings | self._own_settings).values())
        return YamlSettings(self.path, settings, architecture, outcomes, self.has_problems)

    def origin(self, name: str, node: Node | None = None) -> str:
        return f"{self.path}, line {(node or self.nodes[name]).line}, {name}"

    def note(self, message: str) -> None:
        self._findings.notes.append(message)

    def problem(self, name: str, message: str, node: Node | None = None) -> None:
        if name.startswith(self.unused_prefixes):
            self.skip(name, "only training reads it")
            return
        self.has_problems = True
        self._findings.problems.append(f"{self.origin(name, node)}: {message}")

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Report a ValueError in the block as a problem with this key."""
        try:
            yield
        except ValueError as error:
            self.problem(name, str(error))

    def skip(self, name: str, reason: str) -> None:
        """Report that this key does not apply, if the file has it."""
        if name in self.nodes:
            self._skipped[reason].append(name)
            self._outcomes[self.nodes[name].line, name] = [f"not applicable: {reason}"]

    def first(self, *names: str) -> str | None:
        """The first of these keys that the file has. Later ones with another value are reported as overridden."""
        given = [name for name in names if name in self.nodes]
        for name in given[1:]:
            if self.nodes[name].plain() != self.nodes[given[0]].plain():
                self.skip(name, f"{given[0]} wins")
        return given[0] if given else None

    def get(self, name: str | None, default: Any) -> Any:
        """A key's value, parsed as the type of `default`."""
        if name is not None and name in self.nodes:
            with self.reading(name):
                return Spec("", kind=type(default)).parse(self.nodes[name].text)
        return default

    def get_list(self, name: str) -> list[str]:
        """A key's values. A single value is a list of one."""
        if name in self.nodes:
            with self.reading(name):
                return [item.text for item in self.nodes[name].items]
        return []

    def copy(self, target: str, *names: str) -> None:
        """Set an option to the value of the first of these keys that the file has."""
        if name := self.first(*names):
            self.set(target, self.get(name, ""), name)

    def set(self, target: str, value: object, name: str, is_implied: bool = False) -> None:
        """Set an option because of the key `name`."""
        setting = Setting(target, as_text(value), self.origin(name), is_implied)
        if name in self._dialect_keys:
            self._dialect_settings[target] = setting
        else:
            other = self._own_settings.get(target)
            if other and other.text != setting.text:
                self.problem(name, f"it is one option with {other.origin}, which has another value. Keep one.")
            self._own_settings[target] = setting
        self._record(name, target, value)

    def is_set(self, *targets: str) -> bool:
        """Whether the file, its conf or the command line sets one of these options."""
        return any(
            target in self._dialect_settings or target in self._own_settings or target in self._overridden
            for target in targets
        )

    def default(self, **values: object) -> None:
        """Give options the other trainer's defaults, unless a key has set them."""
        for target, value in values.items():
            setting = Setting(target, as_text(value), f"the default of {self.dialect}", is_implied=True)
            self._dialect_settings.setdefault(target, setting)

    def set_length(self, name: str) -> None:
        """Divide the length of a whole sequence between the context and the reply."""
        length = self.get(name, 0)
        self.set("max_src_len", length - length // 2, name)
        self.set("max_tgt_len", length // 2, name)
        self.set("max_knowledge_len", 0, name)

    def set_config_key(self, target: str, value: object, name: str) -> None:
        """Set a key of the model config because of the key `name`."""
        if name in self._dialect_keys and f"architecture.{target}" in self.nodes:
            self.skip(name, f"architecture.{target} wins")
            return
        with self.reading(name):
            parsed = as_text(KEYS[target].parse(value))
            if other := self._config_keys.get(target):
                if name not in self._dialect_keys:
                    self.skip(_key_name(other), f"{name} wins")
                elif other.text != parsed and self._rules[name] is self._rules[_key_name(other)]:
                    self.problem(name, f"it is one key with {other.origin}, which has another value. Keep one.")
            self._config_keys[target] = Setting(target, parsed, self.origin(name))
        self._record(name, target, value)

    def config_value(self, target: str) -> str:
        return self._config_keys[target].text if target in self._config_keys else ""

    def drop_config_keys(self, is_dropped: Callable[[str], bool], reason: str) -> None:
        for target in list(filter(is_dropped, self._config_keys)):
            self.skip(_key_name(self._config_keys.pop(target)), reason)

    def data_files(self, value: str, *splits: str) -> list[str]:
        """A file, or the data files in a folder. If their names have splits, those of the first of `splits` found."""
        folder = locate(value, self.folders)
        if not folder.is_dir():
            return [value]
        files = [file for file in sorted(folder.glob("[!.]*")) if _DATA_FILE.fullmatch(file.name)]
        words = {file: set(re.split("[^a-z]+", file.name.lower())) for file in files}
        if not any(words[file] & {*splits, *_SPLITS} for file in files):
            return [str(file) for file in files] or [value]
        for split in splits:
            if of_split := [str(file) for file in files if split in words[file]]:
                return of_split
        return [value]

    def _rule(self, name: str) -> KeyRule | None:
        if name in self._rules:
            return self._rules[name]
        for pattern, rule in self._rules.items():
            if pattern.endswith("*") and name.startswith(pattern[:-1]):
                return rule
        return None

    def _apply(self, rule: KeyRule, name: str, node: Node) -> None:
        outcome = self._outcomes[node.line, name]
        if rule.kind == NOT_APPLICABLE:
            self.skip(name, rule.explanation)
        elif rule.kind == REFUSED and rule.is_harmless(node):
            outcome.append("asks for nothing")
        elif rule.kind == REFUSED:
            self.problem(name, f"refused, because {rule.explanation}. {rule.remedy}")
        with self.reading(name):
            for target, convert in rule.options.items():
                if rule.sets_model_config:
                    self.set_config_key(target, convert(node), name)
                else:
                    self.set(target, convert(node), name)

    def _warn_of_unknown_key(self, name: str, node: Node) -> None:
        self._num_unknown += 1
        self._outcomes[node.line, name].append("unknown")
        warning = f"{self.path}, line {node.line}: {excerpt(name, 100)} is not a known key, and has no effect."
        if self._num_unknown <= _MAX_HINTS and (similar := self._similar_key(name)):
            warning += f" Did you mean {similar}?"
        self._findings.warnings.append(warning)

    def _similar_key(self, name: str) -> str | None:
        """The same key in another section, or else a similar one in this section."""
        section, _, last = name.rpartition(".")
        for known in self._rules:
            if known.endswith(f".{last}"):
                return known
        siblings = [
            known.rpartition(".")[2] for known in (*self._rules, *self._sections) if known.rpartition(".")[0] == section
        ]
        match = nearest(last[:100], siblings, cutoff=0.78)
        if match and section:
            return f"{section}.{match}"
        return match

    def _record(self, name: str, target: str, value: object) -> None:
        is_secret = target in SPECS_BY_ANY_NAME and SPECS_BY_ANY_NAME[target].is_secret
        shown = "(hidden)" if is_secret else as_text(value).replace("\n", " ")
        self._outcomes[self.nodes[name].line, name].append(f"{target}={shown}")


def _key_name(setting: Setting) -> str:
    """The YAML key that made a setting, which ends its origin."""
    return setting.origin.rpartition(", ")[2]
