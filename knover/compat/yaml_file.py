"""A YAML file as text with line numbers. No object is constructed, and no value is typed before its option is known."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from knover.common.errors import UserError, excerpt
from knover.common.reading import TextFile

MAX_CHARACTERS = 256_000
MAX_VALUES = 50_000
"""After aliases are expanded."""
MAX_DEPTH = 30

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {
    _TAG + name for name in ("str", "int", "float", "bool", "null", "timestamp", "seq", "map", "value", "merge")
}


@dataclass(frozen=True)
class Node:
    value: "str | list[Node] | dict[str, Node]"
    """Null is the empty string."""
    line: int

    @property
    def items(self) -> "list[Node]":
        """A single value is a list of one."""
        if isinstance(self.value, list):
            return self.value
        return [self] if self.value else []

    @property
    def children(self) -> "dict[str, Node]":
        return self.value if isinstance(self.value, dict) else {}

    @property
    def text(self) -> str:
        """Raises ValueError for a list or a mapping."""
        if not isinstance(self.value, str):
            raise ValueError(f"expected one value, found a {'list' if isinstance(self.value, list) else 'mapping'}.")
        return self.value

    def plain(self) -> object:
        """The value without line numbers, for comparing."""
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [item.plain() for item in self.value]
        return self.value

    def keys_below(self, path: str) -> "Iterator[tuple[str, Node]]":
        """Each child, with its dotted name."""
        return ((f"{path}.{key}".lstrip("."), child) for key, child in self.children.items())


def read_yaml(path: Path) -> Node:
    if not os.path.isfile(path):
        raise UserError(f"yaml_config: there is no file {path}. Check the path.")
    text = next(TextFile(path).blocks(MAX_CHARACTERS + 2), "").rstrip("\x1a")
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{path} is longer than the limit of {MAX_CHARACTERS:,} characters for YAML. Check the path.")
    try:
        documents = [_Reader(path).node(root, 0) for root in yaml.compose_all(text, yaml.SafeLoader)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if "\xa0" in text:
            line = text.count("\n", 0, text.index("\xa0")) + 1
            raise UserError(
                f"{path} is not valid YAML, and line {line} has a no-break space. Use plain spaces."
            ) from None
        raise UserError(
            f"{path}, line {line}: not valid YAML ({' '.join(filter(None, (error.context, error.problem)))}). "
            "Indent with spaces, write key: value, and quote a value that has a colon."
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(
            f"{path}, line {line}: YAML does not allow the character U+{error.character:04X}. Remove it."
        ) from None
    except RecursionError:
        raise UserError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels. Check the path.") from None
    documents = [document for document in documents if document.value]
    if len(documents) != 1 or not documents[0].children:
        raise UserError(f"{path} must hold one YAML document, of lines such as key: value.")
    return documents[0]


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._values = 0

    def node(self, source: yaml.Node, depth: int) -> Node:
        line = source.start_mark.line + 1
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise UserError(
                f"{self._path}, line {line}: with its aliases expanded, the file passes the limit of {MAX_VALUES:,} "
                f"values or {MAX_DEPTH} levels. Use fewer aliases, and none inside itself."
            )
        if source.tag not in _PLAIN_TAGS:
            raise UserError(
                f"{self._path}, line {line}: the tag {excerpt(source.tag)} is not read. Write a plain value."
            )
        if isinstance(source, yaml.SequenceNode):
            return Node([self.node(item, depth + 1) for item in source.value], line)
        if isinstance(source, yaml.MappingNode):
            return Node(self._mapping(source, depth), line)
        is_null = source.tag == _TAG + "null" or source.value == "None"  # files written by Python's str() have None
        return Node("" if is_null else source.value, line)

    def _mapping(self, source: yaml.MappingNode, depth: int) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for key, value in source.value:
            child = Node(self.node(value, depth + 1).value, key.start_mark.line + 1)
            place = f"{self._path}, line {child.line}"
            if key.tag == _TAG + "merge":
                if not all(isinstance(other.value, dict) for other in child.items):
                    raise UserError(f"{place}: << merges mappings only. Check its alias.")
                for other in child.items:
                    merged = other.children | merged
            elif not isinstance(key, yaml.ScalarNode):
                raise UserError(f"{place}: a key must be a name. Write key: value.")
            elif own.setdefault(key.value, child).plain() != child.plain():
                raise UserError(f"{place}: {key.value} has another value on line {own[key.value].line}. Keep one.")
        return merged | own
