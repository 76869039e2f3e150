"""How an option is declared, and how text becomes its value."""

import dataclasses
import math
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from knover.common.errors import did_you_mean, excerpt
from knover.common.registry import Registry

T = TypeVar("T")

TRAIN = frozenset({"train"})
EVALUATE = frozenset({"evaluate"})
INFER = frozenset({"infer"})
SELF_CHAT = frozenset({"self_chat"})
SERVER = frozenset({"run_server"})
LOAD = frozenset({"load"})
"""knover.load, in Python."""
CHATS = SELF_CHAT | SERVER | {"interact"}
LIVE_JOBS = CHATS | LOAD
NUMERICALIZE = frozenset({"pre_numericalize"})
TOOLS = NUMERICALIZE | {"pre_tokenize"}
SCORED_JOBS = TRAIN | EVALUATE
FILE_JOBS = TRAIN | EVALUATE | INFER
REPLY_JOBS = INFER | LIVE_JOBS
EXPORT = frozenset({"save_inference_model"})
MODEL_JOBS = FILE_JOBS | LIVE_JOBS | EXPORT
WEIGHT_TOOLS = frozenset({"merge_lora", "export_hf"})
EXPAND = frozenset({"expand_embedding"})
BUILD_TOKENIZER = frozenset({"build_tokenizer"})
SPLIT = frozenset({"split_data"})
CONVERT = frozenset({"convert_data"})
TEXT_TOOLS = BUILD_TOKENIZER | SPLIT | CONVERT
SCORE_REPLIES = frozenset({"score_replies"})
COMPARE = frozenset({"compare"})
REPORT = frozenset({"report"})
ANALYSES = SCORE_REPLIES | COMPARE | REPORT
DATA_JOBS = FILE_JOBS | NUMERICALIZE | TEXT_TOOLS | SCORE_REPLIES
TOKENIZER_JOBS = MODEL_JOBS | TOOLS
EVERY_JOB = TOKENIZER_JOBS | WEIGHT_TOOLS | EXPAND | TEXT_TOOLS | ANALYSES

TRUE_WORDS = ("true", "t", "yes", "y", "1", "on")
FALSE_WORDS = ("false", "f", "no", "n", "0", "off")
_NOT_SUPPORTED_YET = {
    "model": ("Classifier", "PlatoKAG", "Diamante"),
    "task": ("Classification", "KnowledgeAugmentedGeneration", "DenseEmbedding"),
    "ranking_score": ("ranking_score",),
}


@dataclass(frozen=True)
class Spec:
    """Everything that is known about one option or architecture key."""

    help: str
    default: Any = None
    name: str = ""
    kind: type = str
    group: str = ""
    jobs: frozenset[str] = frozenset()
    aliases: tuple[str, ...] = ()
    choices: tuple[str, ...] | Registry[Any] = ()
    words: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Words that stand for a value, such as `auto`."""
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    when: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The option has an effect only where these others have these values (True: any but off)."""
    conf_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """By job: Knover's shell scripts had other defaults than its flags."""
    required: bool = False
    is_input_path: bool = False
    is_recorded: bool = False
    """A checkpoint remembers the value."""
    is_secret: bool = False
    """The value is never shown."""

    @property
    def allowed(self) -> list[str]:
        return self.choices.names() if isinstance(self.choices, Registry) else list(self.choices)

    def parse(self, given: object) -> Any:
        """The value of some text or of a JSON scalar. A ValueError says what was expected."""
        text = str(given)
        word = text.strip().lower()
        if word in self.words:
            return self.words[word]
        if self.kind is bool:
            if word not in TRUE_WORDS + FALSE_WORDS:
                raise ValueError(f"expected {' or '.join(['true', 'false', *self.words])}, found {excerpt(text)}.")
            return word in TRUE_WORDS
        if self.kind in (int, float):
            return self._parse_number(text)
        text = text.strip() if self.allowed else text
        if self.allowed and text not in self.allowed:
            if text in _NOT_SUPPORTED_YET.get(self.name, ()):
                raise ValueError(f"{text} is not supported yet. Choose from {', '.join(self.allowed)}.")
            hint = did_you_mean(text, self.allowed) or " For one of your own, set plugins." * isinstance(
                self.choices, Registry
            )
            raise ValueError(f"expected one of {', '.join(self.allowed)}, found {excerpt(text)}.{hint}")
        return text

    def _parse_number(self, text: str) -> float:
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        limits = {"at least": self.at_least, "above": self.above, "at most": self.at_most, "below": self.below}
        if not (
            math.isfinite(number)
            and (self.kind is float or number.is_integer())
            and (self.at_least is None or number >= self.at_least)
            and (self.above is None or number > self.above)
            and (self.at_most is None or number <= self.at_most)
            and (self.below is None or number < self.below)
        ):
            noun = "a whole number" if self.kind is int else "a number"
            bounds = " and ".join(f"{word} {limit:,}" for word, limit in limits.items() if limit is not None)
            raise ValueError(f"expected {noun}{' that is ' if bounds else ''}{bounds}, found {excerpt(text)}.")
        if self.kind is float:
            return number
        return int(text) if text.isdecimal() else int(number)


def option(default: T, help: str, **details: Any) -> T:
    """Declare a dataclass field as an option. `details` are the fields of Spec."""
    return dataclasses.field(default=default, metadata={"spec": Spec(help, default, **details)})


def required_key(help: str, **details: Any) -> Any:
    """Declare a dataclass field that has no default."""
    return dataclasses.field(metadata={"spec": Spec(help, required=True, **details)})


def specs_of(cls: type, group: str = "") -> dict[str, Spec]:
    """A class's options. Its JOBS and WHEN are the defaults for `jobs` and `when`."""
    specs = {}
    hints = typing.get_type_hints(cls)
    for field in dataclasses.fields(cls):
        spec: Spec = field.metadata["spec"]
        specs[field.name] = dataclasses.replace(
            spec,
            name=field.name,
            kind=next(iter(typing.get_args(hints[field.name])), hints[field.name]),
            group=group,
            jobs=spec.jobs or getattr(cls, "JOBS", frozenset()),
            when={**getattr(cls, "WHEN", {}), **spec.when},
        )
    return specs


def as_text(value: object) -> str:
    """A value as it is written in a conf."""
    if value is None:
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)
