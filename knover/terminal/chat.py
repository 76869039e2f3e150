"""The chat's turns and commands."""

import logging
import os
import re
import textwrap
from collections.abc import Callable
from pathlib import Path

from knover.common.errors import UserError, excerpt
from knover.common.writing import explaining_write_errors
from knover.config.score_weights import SCORES
from knover.data.builders.base import KNOWLEDGE_CUT, OLD_TURNS_LOST, SYSTEM_TEXT_MOVED, explain_cut
from knover.data.dialogue import RowError, Source
from knover.data.live import chat_dialogue
from knover.data.transcripts import messages_line
from knover.decoding.draft import Draft, Request
from knover.decoding.ranking import UNFINISHED
from knover.tasks.generation.task import DialogGeneration
from knover.terminal.console import Console

logger = logging.getLogger(__name__)

MAX_TURN_LENGTH = 100_000
_DEFAULT_FILE = "chats.jsonl"
_COMMAND = re.compile(r"(?:\[(?P<bracketed>[A-Z]+)\]|/(?P<slashed>[a-z]+))(?:\s+(?P<argument>.*))?")
_HELP = {
    "undo": "take back the last exchange",
    "retry": "sample the last reply again",
    "candidates": "show the last reply's candidates and their scores",
    "sources": "show the passages that the last reply was given",
    "save": f"add the conversation to a file of training data; /save FILE, or else {_DEFAULT_FILE}",
    "next": "start a new conversation",
    "help": "show this",
    "exit": "quit; so does Ctrl-D",
}


class Chat:
    """Every rank runs the same chat. Rank 0 reads the keyboard, and broadcasts each line."""

    def __init__(self, task: DialogGeneration) -> None:
        self._task = task
        self._engine = task.engine
        self._console = Console([f"/{name}" for name in _HELP], task.ranks.is_first)
        self._turns: list[str] = []
        self._drafts: list[Draft] = []
        """One for each reply."""

    def run(self) -> None:
        ranks, console = self._task.ranks, self._console
        commands: dict[str, Callable[[], None]] = {
            "undo": self._undo,
            "retry": self._retry,
            "candidates": self._show_candidates,
            "sources": self._show_sources,
            "next": self._start_again,
            "help": self._show_help,
        }
        console.write("Enter [EXIT] to quit, [NEXT] to start a new conversation, or /help for more.")
        while (line := ranks.broadcast(console.read() if ranks.is_first else "")) is not None:
            found = _COMMAND.fullmatch(line)
            name = (found["bracketed"] or found["slashed"]).lower() if found else ""
            argument = (found and found["argument"]) or ""
            try:
                if name == "exit" and not argument:
                    return
                if name == "save":
                    self._save(Path(os.path.expanduser(argument.strip("\"'") or _DEFAULT_FILE)))
                elif name in commands and not argument:
                    commands[name]()
                elif found and found["slashed"] and (name in _HELP or not argument):
                    logger.warning("That is not a command. /help lists them.")
                elif len(line) > MAX_TURN_LENGTH:
                    logger.warning(f"That turn has more than {MAX_TURN_LENGTH:,} characters, and is left out.")
                elif line:
                    self._answer([*self._turns, line])
            except UserError as error:
                logger.error(error)
            except KeyboardInterrupt:
                if ranks.degrees.ranks > 1 or not console.is_terminal:  # the ranks would stop at different steps
                    raise
                console.write("\nStopped. The conversation is as it was before.")

    def _answer(self, turns: list[str], attempt: int = 0) -> None:
        engine, console = self._engine, self._console
        decoder = engine.decoder()
        console.write("[Bot]: ", end="")
        try:
            with console.spinner():
                draft = engine.begin(Request(chat_dialogue(turns, ""), engine.decoding, data_id=attempt), decoder)
                while not draft.has_one_candidate and decoder.is_busy:
                    decoder.step()
            while decoder.is_busy:
                decoder.step()
                console.write(draft.fresh_text(), end="")
            with console.spinner():
                winner = engine.finish(draft, winner_only=True)[0]
        except RowError as error:
            console.write()
            logger.warning(f"That turn is left out: {error}")
            return
        console.write(draft.fresh_text(winner))
        for number, source in enumerate(draft.sources or (), 1):
            console.write(_heading(number, source))
        earlier = self._drafts[: len(turns) // 2]
        known = {KNOWLEDGE_CUT, OLD_TURNS_LOST, SYSTEM_TEXT_MOVED} & {cut for other in earlier for cut in other.cuts}
        for cut in draft.cuts:
            if cut not in known:
                logger.warning(explain_cut(cut))
        for note in draft.notes:
            if not any(note in other.notes for other in earlier):
                logger.warning(note)
        if winner.demoted == UNFINISHED:
            logger.info("(The reply reached max_dec_len.)")
        self._turns, self._drafts = [*turns, winner.text], [*earlier, draft]

    def _has_a_reply(self) -> bool:
        if not self._drafts:
            self._console.write("Nothing has been said yet.")
        return bool(self._drafts)

    def _undo(self) -> None:
        if self._has_a_reply():
            del self._turns[-2:], self._drafts[-1]
            self._console.write("The last exchange is taken back.")

    def _retry(self) -> None:
        if self._has_a_reply():
            before = self._turns[-1]
            self._answer(self._turns[:-1], self._drafts[-1].request.data_id + 1)
            if self._turns[-1] == before:
                self._console.write("That is the same reply. Greedy decoding and beam search have only one.")

    def _show_candidates(self) -> None:
        if not self._has_a_reply():
            return
        with self._console.spinner():
            candidates = self._engine.finish(self._drafts[-1])
        names = [name for name in SCORES if name in candidates[0].to_json()]
        self._console.write("".join(f"{name.removesuffix('_score'):>10}" for name in names) + "  reply")
        for item in candidates:
            scores = "".join(f"{getattr(item, name):10.3f}" for name in names)
            line = f"{scores}  {' '.join(item.text.split())}"
            if item.demoted:
                line += f"  ({item.demoted})"
            self._console.write(line)

    def _show_sources(self) -> None:
        if not self._has_a_reply():
            return
        sources = self._drafts[-1].sources
        if sources is None:
            self._console.write("This chat has no documents. Set documents to a folder or a file.")
        elif not sources:
            self._console.write("No passage fitted the last turn.")
        for number, source in enumerate(sources or (), 1):
            self._console.write(_heading(number, source))
            self._console.write(textwrap.indent(source["text"], " " * 6))

    def _start_again(self) -> None:
        self._turns, self._drafts = [], []
        self._console.write("A new conversation starts.")

    def _show_help(self) -> None:
        for name, meaning in _HELP.items():
            self._console.write(f"  /{name:11} {f'[{name.upper()}]':13} {meaning}")
        self._console.write("  Ctrl-C stops a reply. The arrow keys edit and recall lines.")

    def _save(self, path: Path) -> None:
        if not self._has_a_reply() or not self._task.ranks.is_first:
            return
        records = self._task.options.records
        by_turn = {2 * exchange + 1: draft.sources for exchange, draft in enumerate(self._drafts)}
        sources = {turn: own for turn, own in by_turn.items() if own is not None}
        _append(path, messages_line(self._turns, True, records.system_prompt, records.persona, sources))
        self._console.write(f"Added {len(self._turns)} turns to {path}.")


def _heading(number: int, source: Source) -> str:
    place = source.get("url") or source["id"]
    title = source["title"] or excerpt(source["text"])
    return f"  [{number}] " + " ".join(f"{title} ({place}, score {source['score']:.2f})".split())


def _append(path: Path, line: str) -> None:
    if path.suffix != ".jsonl":  # or another kind of file might be damaged
        raise UserError(f"{path} is not a .jsonl file. Name one, and conversations are added to it.")
    with explaining_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            if file.read(1) not in (b"", b"\n"):  # an editor has left the last line without its end
                line = "\n" + line
            file.write(line.encode() + b"\n")
