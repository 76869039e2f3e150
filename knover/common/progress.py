"""Progress bars, shown on a terminal only."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress_bar(
    label: str, items: Iterable[Any] | None = None, total: int = 0, initial: int = 0, unit: str = "step"
) -> "tqdm[Any]":
    return tqdm(items, label, total or None, initial=initial, unit=unit, leave=False, dynamic_ncols=True, disable=None)
