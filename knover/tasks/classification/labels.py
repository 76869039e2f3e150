"""A classifier's labels: finding them in the training file, and turning a row's label into a class index."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from knover.common.errors import Findings, UserError, did_you_mean, excerpt, some_of
from knover.data.dialogue import RowError
from knover.tasks.classification.options import MAX_CLASSES

# pandas writes a column of whole numbers as 1.0, 2.0 once it has held an empty cell.
_WHOLE_NUMBER = re.compile(r"(-?[0-9]{1,18})(\.0+)?")
_ROWS_TO_JUDGE_A_COLUMN = 20


def normalize(label: str) -> str:
    """The label with single spaces inside and none around it. A whole number loses its decimal point."""
    label = " ".join(label.split())
    number = _WHOLE_NUMBER.fullmatch(label)
    return number[1] if number else label


def as_index(label: str) -> int | None:
    """The class index that a normalized label spells, or None if it is not one."""
    if _WHOLE_NUMBER.fullmatch(label) and int(label) >= 0:
        return int(label)
    return None


def split_names(label_names: str) -> list[str]:
    """The names in a value of the option label_names."""
    if not label_names.strip():
        return []
    separator = "\n" if "\n" in label_names.strip() else ","
    return [normalize(name) for name in label_names.strip().split(separator)]


def join_names(names: Sequence[str]) -> str:
    separator = "\n" if any("," in name for name in names) else ","
    return separator.join(names)


class Labels:
    """The classes of one model. They have either names, or only their indices."""

    def __init__(self, num_classes: int, label_names: str) -> None:
        self.names = split_names(label_names)
        self.values: Sequence[str | int] = self.names or range(num_classes)
        """What inference writes for each class."""
        self._indices = {name: index for index, name in enumerate(self.names)}
        # Where the names are numbers themselves, such as 200 and 404, the label 1 is a mistake and not an index.
        self._takes_indices = all(as_index(name) is None for name in self.names)

    def find(self, label: str) -> int | None:
        """The class index of a normalized label, or None if there is no such class."""
        if label in self._indices:
            return self._indices[label]
        index = as_index(label)
        if self._takes_indices and index is not None and index < len(self.values):
            return index
        return None

    def index(self, text: str) -> int:
        """The class index of a row's label. Raises RowError."""
        label = normalize(text)
        if not label:
            raise RowError("the label is empty. Fill it in.")
        index = self.find(label)
        if index is not None:
            return index
        if self.names:
            hint = did_you_mean(label, self.names) or f" It has {some_of(self.names)}."
            raise RowError(f"the model has no label {excerpt(label)}.{hint}")
        raise RowError(
            f"expected a label from 0 to {len(self.values) - 1}, as num_classes is {len(self.values)}, found "
            f"{excerpt(label)}. Correct the label, or set label_names or num_classes."
        )


def count_labels(texts: Iterable[str]) -> Counter[str]:
    """How many rows have each label. An empty one is left out here, and reported when its row is read."""
    counts: Counter[str] = Counter()
    for label in filter(None, map(normalize, texts)):
        counts[label] += 1
        if len(counts) > MAX_CLASSES:
            raise UserError(
                f"train_file has more than {MAX_CLASSES:,} different labels, such as {excerpt(label)}. "
                "Check that field_names names the right column as the label."
            )
    return counts


def are_indices(labels: Collection[str]) -> bool:
    """Numbers such as 0, 1, 2 or 1 to 5 are class indices. Scattered ones, such as 200 and 404, are names."""
    indices = [index for index in map(as_index, labels) if index is not None]
    return len(indices) == len(labels) and max(indices) < min(2 * len(indices), MAX_CLASSES)


def warn_of_likely_mistakes(counts: Counter[str], findings: Findings) -> None:
    spellings = defaultdict(list)
    for label in sorted(counts):
        spellings[label.casefold()].append(label)
    variants = [" and ".join(labels) for labels in spellings.values() if len(labels) > 1]
    if variants:
        findings.warnings.append(
            f"train_file has labels that differ only in letter case, and each is a class of its own: "
            f"{some_of(variants)}. Spell them alike if they mean the same."
        )
    rows = sum(counts.values())
    if rows >= _ROWS_TO_JUDGE_A_COLUMN and len(counts) > rows / 2:
        findings.warnings.append(
            f"train_file has {len(counts):,} different labels in {rows:,} rows, so most have one example. "
            "Check that field_names names the right column as the label."
        )
