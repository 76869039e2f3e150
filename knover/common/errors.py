"""The one exception for mistakes that a user can mend."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

USER_ERROR_STATUS = 2


class UserError(Exception):
    """Each problem names a file, line or option, and the remedy. Printed without a traceback."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class Interrupted(BaseException):
    """A signal ends the job. Raised so that partial files are removed on the way out."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


class Findings:
    """Gathers everything that is wrong with a job, so that one attempt shows it all."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self.notes: list[str] = []

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Record a UserError from the block, and carry on after it."""
        try:
            yield
        except UserError as error:
            self.problems.extend(error.problems)

    def note_unused(self, names_by_reason: Mapping[str, Iterable[str]]) -> None:
        for reason, given in names_by_reason.items():
            names = list(dict.fromkeys(given))
            self.notes.append(f"{', '.join(names)} {'does' if len(names) == 1 else 'do'} not apply: {reason}.")

    def raise_problems(self) -> None:
        if self.problems:
            raise UserError(*dict.fromkeys(self.problems))


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def did_you_mean(name: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence to append to a message, or nothing where no known name is close."""
    match = nearest(name, known)
    return f" Did you mean {prefix}{match}?" if match else ""


def excerpt(text: str, limit: int = 60) -> str:
    """A user's text, quoted and short enough for a message."""
    return repr(text if len(text) <= limit else text[:limit] + "...")


def some_of(names: Iterable[str], limit: int = 8) -> str:
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def counted(count: int, noun: str, plural: str = "") -> str:
    """Such as "1 row" or "1,200 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"
