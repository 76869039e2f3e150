"""Telling whose YAML a file is."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from knover.common.errors import Findings
from knover.config.jobs import TRAIN, Job
from knover.config.yaml_dialects import axolotl, axolotl_keys, mindformers, mindformers_keys
from knover.config.yaml_dialects.document import Node, read_yaml
from knover.config.yaml_dialects.fates import Fate
from knover.config.yaml_dialects.translation import Translation


class Dialect(NamedTuple):
    name: str
    is_it: Callable[[Node], bool]
    fates: Mapping[str, Fate]
    apply_rules: Callable[[Translation], None]
    training_keys: tuple[str, ...] = ()


DIALECTS = (
    Dialect(
        "MindSpore Transformers",
        mindformers.is_it,
        mindformers_keys.FATES,
        mindformers.apply_rules,
        mindformers.TRAINING_KEYS,
    ),
    Dialect("Axolotl", axolotl.is_it, axolotl_keys.FATES, axolotl.apply_rules, axolotl.TRAINING_KEYS),
    Dialect("knover", lambda _: True, {}, lambda _: None),
)


def translate(job: Job, path: Path, folders: Sequence[Path], findings: Findings) -> Translation:
    root = read_yaml(path)
    dialect = next(dialect for dialect in DIALECTS if dialect.is_it(root))
    translation = Translation(path, folders, dialect.name, dialect.fates, findings)
    translation.idle_keys = () if job.does(TRAIN) else dialect.training_keys
    for name, node in root.children.items():
        translation.read(name, node)
    dialect.apply_rules(translation)
    translation.finish()
    return translation
