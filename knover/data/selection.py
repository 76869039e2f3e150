"""Which part of a data source to read: a split and a slice of it, as in `dialogues.json#train[:20%]`."""

import re
from collections.abc import Sequence
from pathlib import Path, PosixPath
from typing import NamedTuple

from knover.common.errors import UserError, some_of

HOW_TO_CHOOSE = "to choose, add #NAME to the path"

_SUFFIX = re.compile(r"(?P<source>.+?)(#(?P<split>[^#/\[]+))?(\[(?P<start>-?\d+%?)?:(?P<stop>-?\d+%?)?\])?")
_USUAL_SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval", "test"),
    "test": ("test", "testing", "validation", "valid", "val", "dev", "eval"),
}
SPLIT_NAMES = {name for names in _USUAL_SPLITS.values() for name in names}


class Selection(NamedTuple):
    purpose: str = "train"
    """train, validation or test. It chooses the split where the user has named none."""
    split: str = ""
    """A hub data set's split, a key of a JSON object, or a workbook's sheet."""
    start: str = ""
    stop: str = ""
    """The bounds of the slice as they were written: a number of records, or a percentage."""
    shards: tuple[Path, ...] = ()
    """All the files that the slice runs over, in order."""

    @property
    def is_sliced(self) -> bool:
        return bool(self.start or self.stop)

    @property
    def suffix(self) -> str:
        split = f"#{self.split}" if self.split else ""
        return f"{split}[{self.start}:{self.stop}]" if self.is_sliced else split

    def bounds(self, count: int) -> range:
        """The records that the slice takes out of `count`. Percentages round as in the datasets library."""

        def index(bound: str) -> int | None:
            if bound.endswith("%"):
                return round(int(bound[:-1]) * count / 100)
            return int(bound) if bound else None

        return range(count)[index(self.start) : index(self.stop)]

    def find_split(self, available: Sequence[str]) -> str | None:
        """The split that the user named, or else one with a usual name for the purpose. Case does not matter."""
        by_lower_case = {name.lower(): name for name in available}
        wanted = [self.split.lower()] if self.split else _USUAL_SPLITS[self.purpose]
        return next((by_lower_case[name] for name in wanted if name in by_lower_case), None)

    def choose_split(self, available: Sequence[str], source: object) -> str:
        found = self.find_split(available)
        if found is not None:
            return found
        if len(available) > 1 or self.split:
            raise UserError(
                f"{source} has no split called {self.split or self.purpose}. "
                f"It has {some_of(available, 20)}. Name one, as in {source}#{available[0]}."
            )
        if self.purpose == "validation" and available[0].lower() in _USUAL_SPLITS["train"]:
            raise UserError(
                f"{source} has only the split {available[0]}. To hold out part of the training data, set val_set_size "
                f"in place of valid_file. To validate on this split anyway, write {source}#{available[0]}."
            )
        return available[0]

    def refuse_split(self, source: object) -> None:
        """For a source without splits. All of it counts as `train`, as in the datasets library."""
        if self.split and self.split != "train":
            raise UserError(f"{source} has no splits. Remove #{self.split} from its path.")


class SelectedPath(PosixPath):
    """A path that carries its selection, so that code which only passes paths on needs to know nothing of it."""

    selection = Selection()

    @classmethod
    def of(cls, path: Path, selection: Selection) -> "SelectedPath":
        selected = cls(path)
        selected.selection = selection
        return selected


def selection_of(path: Path) -> Selection:
    return path.selection if isinstance(path, SelectedPath) else Selection()


def parse_selection(value: str, purpose: str = "train") -> tuple[str, Selection]:
    """The source, and the selection that follows it."""
    found = _SUFFIX.fullmatch(value)
    if not found:
        return value, Selection(purpose)
    return found["source"], Selection(purpose, found["split"] or "", found["start"] or "", found["stop"] or "")
