"""One row of the doctor's table."""

from collections.abc import Callable
from typing import NamedTuple


class Result(NamedTuple):
    passed: bool
    found: str


class Check(NamedTuple):
    name: str
    run: Callable[[], Result]
    why_skipped: str = ""
    """If this is set, the check does not apply to this device, and is not run."""
