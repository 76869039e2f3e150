"""The chat's screen and keyboard: a terminal, or pipes."""

import itertools
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from knover.common.reading import MAX_LINE_LENGTH
from knover.common.terminal import printable

logger = logging.getLogger(__name__)

_PROMPT = "[Human]: "
_SECONDS_OF_A_FRAME = 0.12
_ECHOED_CHARACTERS = 1000


class Console:
    def __init__(self, commands: Sequence[str], has_keyboard: bool) -> None:
        self.is_terminal = has_keyboard and sys.stdin.isatty() and sys.stdout.isatty()
        self._read = _editor(commands) if self.is_terminal else _read_plainly

    def read(self) -> str | None:
        """None at Ctrl-D or the end of the input. On a terminal, Ctrl-C only drops the line."""
        while True:
            try:
                return self._read().encode(errors="replace").decode().removeprefix("\ufeff").strip()
            except EOFError:
                return None
            except KeyboardInterrupt:
                if not self.is_terminal:
                    raise

    def write(self, text: str = "", end: str = "\n") -> None:
        print(printable(text), end=end, flush=True)

    @contextmanager
    def spinner(self) -> Iterator[None]:
        is_over = threading.Event()

        def spin() -> None:
            for frame in itertools.cycle("|/-\\"):
                print(f"{frame}\b", end="", flush=True)
                if is_over.wait(_SECONDS_OF_A_FRAME):
                    print(" \b", end="", flush=True)
                    return

        thread = threading.Thread(target=spin, daemon=True)
        try:
            if self.is_terminal and not logger.isEnabledFor(logging.DEBUG):  # it would draw into the log's lines
                thread.start()
            yield
        finally:
            is_over.set()
            if thread.is_alive():
                thread.join()


def _editor(commands: Sequence[str]) -> Callable[[], str]:
    from prompt_toolkit import PromptSession  # slow to import
    from prompt_toolkit.completion import WordCompleter

    completer = WordCompleter(list(commands), sentence=True)
    session: PromptSession[str] = PromptSession(
        completer=completer, complete_while_typing=False, reserve_space_for_menu=0
    )
    return partial(session.prompt, _PROMPT)


def _read_plainly() -> str:
    print(_PROMPT, end="", flush=True)
    line = part = sys.stdin.readline(MAX_LINE_LENGTH)
    while part and not part.endswith("\n"):  # the line is too long to use anyway
        part = sys.stdin.readline(MAX_LINE_LENGTH)
    if not (line and sys.stdin.isatty()):  # a terminal has echoed it
        echo = line.strip()
        if len(echo) > _ECHOED_CHARACTERS:
            echo = echo[:_ECHOED_CHARACTERS] + "..."
        print(printable(echo))
    if not line:
        raise EOFError
    return line
