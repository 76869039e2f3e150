"""Telling which program a YAML file was written for, and translating it."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from knover.common.errors import Findings
from knover.common.paths import search_folders
from knover.compat.axolotl import keys as axolotl_keys
from knover.compat.axolotl import translate as axolotl
from knover.compat.key_rules import KeyRule
from knover.compat.mindformers import keys as mindformers_keys
from knover.compat.mindformers import translate as mindformers
from knover.compat.translation import Translation
from knover.compat.yaml_file import Node, read_yaml
from knover.config.jobs import TRAIN, Job
from knover.config.settings import YamlSettings


class Dialect(NamedTuple):
    name: str
    matches: Callable[[Node], bool]
    key_rules: Mapping[str, KeyRule]
    translate: Callable[[Translation], None]
    """Reads the keys that depend on each other, and sets the dialect's defaults."""
    training_keys: tuple[str, ...] = ()
    """The keys that start so are not refused in other jobs than training."""


FOREIGN_DIALECTS = (
    Dialect(
        "MindSpore Transformers",
        mindformers.matches,
        mindformers_keys.KEY_RULES,
        mindformers.translate,
        mindformers.TRAINING_KEYS,
    ),
    Dialect("Axolotl", axolotl.matches, axolotl_keys.KEY_RULES, axolotl.translate, axolotl_keys.TRAINING_KEYS),
)
_OWN_DIALECT = Dialect("knover", matches=lambda _: True, key_rules={}, translate=lambda _: None)


def translate_yaml(job: Job, path: Path, overridden: Collection[str], findings: Findings) -> YamlSettings:
    """`overridden` names the options that a conf or the command line sets."""
    root = read_yaml(path)
    dialect = next(dialect for dialect in (*FOREIGN_DIALECTS, _OWN_DIALECT) if dialect.matches(root))
    folders = search_folders(path.parent)
    file = Translation(path, folders, dialect.name, dialect.key_rules, job.does(TRAIN), overridden, findings)
    if not file.is_training:
        file.unused_prefixes = dialect.training_keys
    for name, node in root.children.items():
        file.read(name, node)
    dialect.translate(file)
    return file.finish()
