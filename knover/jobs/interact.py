"""Chat in a terminal, or on a pipe."""

import logging
import sys
from collections.abc import Iterator

from knover.data.builders.base import LAST_TURN_CUT
from knover.jobs.building import build_task, report_cuts
from knover.jobs.plan import Plan
from knover.tasks.dialog_generation import DialogGeneration

logger = logging.getLogger(__name__)

NEXT, EXIT = "[NEXT]", "[EXIT]"


def run(plan: Plan) -> None:
    task = build_task(plan)
    assert isinstance(task, DialogGeneration)
    engine = task.engine
    print(f"Enter {EXIT} to quit, or {NEXT} to start a new conversation.", flush=True)
    turns: list[str] = []
    lines = _lines()
    while True:  # the first rank has the terminal
        line = task.ranks.decide(next(lines, EXIT) if task.ranks.is_first else "")
        if line == EXIT:
            break
        if line == NEXT:
            turns = []
            print("A new conversation starts.", flush=True)
        elif line:
            turns.append(line)
            cuts_before = engine.builder.tally[LAST_TURN_CUT]
            with task.precision.autocast():
                turns.append(engine.reply([turns], [0])[0].text)
            if engine.builder.tally[LAST_TURN_CUT] > cuts_before:
                logger.warning("That turn is longer than max_src_len, so the model saw only its end.")
            print(f"[Bot]: {turns[-1]}", flush=True)
    report_cuts(task, engine.builder)


def _lines() -> Iterator[str]:
    while True:
        try:
            line = input("[Human]: ").strip().removeprefix("\ufeff")
        except EOFError:
            print()
            return
        if not sys.stdin.isatty():
            print(line)  # a terminal would have echoed it
        yield line
