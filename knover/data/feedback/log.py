"""Appending to a feedback file, so that neither other writers, a crash nor a full disk can spoil it."""

import fcntl
import json
import logging
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

from knover.common.writing import sync_to_disk
from knover.data.feedback import VERSION_KEY
from knover.data.feedback.entries import Entry

logger = logging.getLogger(__name__)

_START_OF_A_LINE = f'{{"{VERSION_KEY}"'.encode()


class FeedbackLog:
    """The file is opened anew for each line, so it can be moved away while the server runs. Methods raise OSError."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def create(self) -> None:
        """Make sure that the file exists, can be written and locked, and ends with a whole line."""
        with self._locked():
            sync_to_disk(self.path.parent)

    def append(self, entry: Entry) -> None:
        """When this returns the line is on the disk. If it raises, no part of the line is."""
        # As ASCII: a crash inside a character of several bytes would leave a file that is not text.
        line = json.dumps(entry.model_dump(mode="json")).encode() + b"\n"
        with self._locked() as file:
            size = file.seek(0, os.SEEK_END)
            try:
                while line:  # a disk that is nearly full takes a part, and refuses the rest
                    line = line[file.write(line) :]
                os.fsync(file.fileno())
            except OSError:
                file.truncate(size)
                raise

    @contextmanager
    def _locked(self) -> Iterator[FileIO]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # released when the file is closed, or its process dies
            self._mend_last_line(file)
            yield file

    def _mend_last_line(self, file: FileIO) -> None:
        """A last line without a line break is one that a crash cut off, or one that an editor saved so."""
        last_line = _after_last_line_break(file)
        if _is_cut_off(last_line):  # nobody was told that it had been saved
            file.truncate(file.seek(0, os.SEEK_END) - len(last_line))
            logger.warning(f"{self.path}: its last line was cut off by a crash, and is removed.")
        elif last_line:
            file.write(b"\n")


def ends_cut_off(path: Path) -> bool:
    with path.open("rb", buffering=0) as file:
        return _is_cut_off(_after_last_line_break(file))


def _after_last_line_break(file: FileIO) -> bytes:
    if not file.seek(0, os.SEEK_END):
        return b""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content[content.rfind(b"\n") + 1 :]


def _is_cut_off(line: bytes) -> bool:
    """Whether it is the start of a line of ours, and not a whole one, even one with a mistake from editing."""
    written = line.rstrip(b"\0")  # after a power cut, zeros may stand for what had not reached the disk
    is_ours = written.startswith(_START_OF_A_LINE) or _START_OF_A_LINE.startswith(written)
    if not line or not is_ours or b"\r" in line:
        return False
    if written != line or not written.rstrip().endswith(b"}"):
        return True
    try:
        json.loads(written.decode(errors="replace"))
    except json.JSONDecodeError as error:
        return error.pos >= len(error.doc) or error.msg.startswith("Unterminated string")
    return False


def can_take_feedback(path: Path) -> bool:
    """Whether a file is absent, empty or already holds feedback, so that appending to it damages nothing."""
    if not path.exists():
        return True
    with path.open("rb") as file:
        start = file.read(1 << 16).strip()
    first_line = start.partition(b"\n")[0]
    is_json_lines = first_line.removeprefix(b"\xef\xbb\xbf").startswith(b"{")
    return not start or (is_json_lines and f'"{VERSION_KEY}"'.encode() in first_line) or _is_cut_off(start)
