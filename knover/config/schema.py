"""How an option is declared, and how text becomes its value."""

import dataclasses
import math
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from knover.common.errors import did_you_mean, excerpt
from knover.common.registry import Registry
from knover.config.jobs import NO_JOB, Job, JobKind

T = TypeVar("T")

TRUE_WORDS = ("true", "t", "yes", "y", "1", "on")
FALSE_WORDS = ("false", "f", "no", "n", "0", "off")


@dataclass(frozen=True)
class Spec:
    """Everything that is known about one option or architecture key."""

    help: str
    default: Any = None
    name: str = ""
    kind: type = str
    owner: type = object
    """The dataclass that declares it."""
    jobs: JobKind = NO_JOB
    aliases: tuple[str, ...] = ()
    choices: Collection[str] = ()
    check_other: Callable[[str], object] | None = None
    """If text that is none of the choices may be valid too, this raises ValueError where it is not."""
    words: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Words that stand for a value, such as `auto`."""
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    when: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The option has an effect only if these other options have these values. A tuple lists alternatives, and True
    stands for any value but false, 0 or empty."""
    when_evaluating: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Further conditions of that form, which hold only for the evaluation job."""
    conf_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The default in a conf, by job name. Knover's shell scripts had other defaults than its flags."""
    required: bool = False
    is_input_path: bool = False
    is_output_path: bool = False
    """The job writes there: a file if the option's name ends in _file, and otherwise a folder."""
    is_in_json: bool = False
    """The architecture JSON may set it too, and then wins."""
    is_recorded: bool = False
    """A checkpoint remembers the value."""
    is_secret: bool = False
    """The value is never shown."""

    @property
    def allowed(self) -> list[str]:
        """The choices, for showing. A registry has no order of its own."""
        if isinstance(self.choices, Mapping):
            return sorted(self.choices)
        return list(self.choices)

    def applies_to(self, job: Job) -> bool:
        if self.name in job.never_takes:
            return False
        return job.does(self.jobs) or self.owner in job.options or self.name in job.also_takes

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
        if self.words and word in self.choices:  # like the words, these choices may be in any letter case
            return word
        if not self.allowed:
            return text
        text = text.strip()
        if text not in self.allowed and self.check_other:
            self.check_other(text)
        elif text not in self.allowed:
            hint = did_you_mean(text, self.allowed)
            if not hint and isinstance(self.choices, Registry):
                hint = " For one of your own, set plugins."
            raise ValueError(f"expected one of {', '.join(self.allowed)}, found {excerpt(text)}.{hint}")
        return text

    def _parse_number(self, text: str) -> float:
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        is_valid = (
            math.isfinite(number)
            and (self.kind is float or number.is_integer())
            and (self.at_least is None or number >= self.at_least)
            and (self.above is None or number > self.above)
            and (self.at_most is None or number <= self.at_most)
            and (self.below is None or number < self.below)
        )
        if not is_valid:
            raise ValueError(f"expected {self._describe_number()}, found {excerpt(text)}.")
        if self.kind is float:
            return number
        if text.isdecimal():  # a float would round a large seed
            return int(text)
        return int(number)

    def _describe_number(self) -> str:
        noun = "a whole number" if self.kind is int else "a number"
        limits = {"at least": self.at_least, "above": self.above, "at most": self.at_most, "below": self.below}
        bounds = [f"{word} {limit:,}" for word, limit in limits.items() if limit is not None]
        if not bounds:
            return noun
        return f"{noun} that is {' and '.join(bounds)}"


def option(default: T, help: str, **details: Any) -> T:
    """Declare a dataclass field as an option. `details` are the fields of Spec."""
    return dataclasses.field(default=default, metadata={"spec": Spec(help, default, **details)})


def required_key(help: str, **details: Any) -> Any:
    """Declare a dataclass field that has no default."""
    return dataclasses.field(metadata={"spec": Spec(help, required=True, **details)})


def specs_of(cls: type) -> dict[str, Spec]:
    """A class's options. The class attributes JOBS, WHEN and WHEN_EVALUATING hold for all of them."""
    specs = {}
    hints = typing.get_type_hints(cls)
    for field in dataclasses.fields(cls):
        spec: Spec = field.metadata["spec"]
        kind = hints[field.name]
        if union_members := typing.get_args(kind):  # `float | None` is parsed as a float
            kind = union_members[0]
        specs[field.name] = dataclasses.replace(
            spec,
            name=field.name,
            kind=kind,
            owner=cls,
            jobs=spec.jobs or getattr(cls, "JOBS", NO_JOB),
            when_evaluating=getattr(cls, "WHEN_EVALUATING", {}),
            when={**getattr(cls, "WHEN", {}), **spec.when},
        )
    return specs


def as_text(value: object) -> str:
    """A value as it is written in a conf."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)
