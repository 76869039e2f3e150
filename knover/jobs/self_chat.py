"""A model talking to itself."""

import json
import logging
from pathlib import Path

from knover.common.progress import progress_bar
from knover.common.reading import read_entries
from knover.common.writing import replacing
from knover.config.options import Options
from knover.data.batching import chunks
from knover.data.dialogue import split_turns
from knover.jobs.building import build_task, report_cuts
from knover.jobs.plan import Plan
from knover.tasks.dialog_generation import DialogGeneration

logger = logging.getLogger(__name__)

DEFAULT_OPENING = "Hi!"


def run(plan: Plan) -> None:
    options = plan.options
    task = build_task(plan)
    assert isinstance(task, DialogGeneration)
    episodes = _openings(options)
    replies = 2 * options.self_chat.num_turn
    with progress_bar("self-chat", total=len(episodes) * replies, unit="reply") as bar, task.precision.autocast():
        for ids in chunks(range(len(episodes)), options.batches.batch_size):
            for _ in range(replies):
                for index, reply in zip(ids, task.engine.reply([episodes[index] for index in ids], ids), strict=True):
                    episodes[index].append(reply.text)
                bar.update(len(ids))
    report_cuts(task, task.engine.builder)
    if not task.ranks.is_first:
        return
    text = json.dumps(episodes, indent=2, ensure_ascii=False)
    if options.files.out_file:
        with replacing(Path(options.files.out_file)) as file:
            file.write(text + "\n")
        logger.info(f"Wrote {len(episodes)} episodes to {options.files.out_file}.")
    else:
        print(text)


def _openings(options: Options) -> list[list[str]]:
    if not options.files.in_file:
        return [[DEFAULT_OPENING] for _ in range(options.self_chat.num_episode)]
    lines = read_entries(Path(options.files.in_file), options.batches.encoding)
    return [split_turns(line) for _, line in lines]
