"""A model talking to itself, or to another."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from knover.commands.building import build_task, report_cuts
from knover.commands.signature import signature_of
from knover.common.errors import Interrupted, UserError
from knover.common.progress import progress_bar
from knover.common.reading import TextFile, read_entries
from knover.common.resumable import ResumableLines
from knover.common.terminal import printable_json
from knover.common.writing import is_device, replacing
from knover.config.options import Options
from knover.data.batching import chunks
from knover.data.dataset import Example
from knover.data.dialogue import RowError, split_turns
from knover.data.live import chat_dialogue
from knover.data.transcripts import messages_line
from knover.decoding.engine import ReplyEngine
from knover.evaluation.episodes import episode_figures, parse_episodes, read_episodes
from knover.planning.plan import Plan
from knover.tasks.dialog_generation import DialogGeneration
from knover.tasks.totals import format_metrics

logger = logging.getLogger(__name__)

DEFAULT_OPENING = "Hi!"


@dataclass
class _Episode:
    number: int
    turns: list[str]
    personas: tuple[str, str]
    """The assistant's, who replies first, and the user's."""

    def example(self, engine: ReplyEngine, side: int) -> Example:
        try:
            return engine.example(chat_dialogue(self.turns, self.personas[side]), self.number)[0]
        except RowError as error:
            raise UserError(f"Episode {self.number + 1}: {error}") from None


def run(plan: Plan) -> None:
    options, episodes = plan.options, _episodes(plan.options)
    task = build_task(plan)
    partner = build_task(plan.partner, beside=task) if plan.partner else task
    assert isinstance(task, DialogGeneration) and isinstance(partner, DialogGeneration)
    output = _open_output(plan) if task.ranks.is_first else None
    first = task.ranks.broadcast(output.count if output else 0)
    shown: list[str] = []
    try:
        for finished in _play(episodes[first:], (task.engine, partner.engine), options):
            lines = [_line(episode, len(episodes), options) for episode in finished]
            if output:
                output.append(lines)
                continue
            shown += lines
            if task.ranks.is_first and not options.files.out_file:
                print(*lines, sep="", end="", flush=True)
    except (KeyboardInterrupt, Interrupted):
        if output:
            logger.info(f"{output.count:,} episodes are kept in {output.partial}. Run the job again to continue.")
        raise
    for side in dict.fromkeys((task, partner)):
        report_cuts(side, side.engine.builder)
    if not task.ranks.is_first:
        return
    if output:
        output.finish()
        logger.info(f"Wrote {output.count:,} episodes to {output.path}.")
    elif options.files.out_file:
        with replacing(Path(options.files.out_file)) as device:
            device.writelines(shown)
    written = read_episodes(output.path) if output else parse_episodes("".join(shown).split("\n"))
    logger.info(f"[Self-chat] {format_metrics(episode_figures(written, 2 * options.self_chat.num_turn))}")


def _play(episodes: Sequence[_Episode], engines: Sequence[ReplyEngine], options: Options) -> Iterator[list[_Episode]]:
    """Each batch, when it has finished."""
    sides = [0, 1] * options.self_chat.num_turn
    for episode in {episode.personas: episode for episode in episodes}.values():  # one that cannot be should fail now
        for side, engine in enumerate(engines if options.files.persona_file else ()):
            episode.example(engine, side)
            engine.builder.clear_counts()  # no reply is made from it
    with progress_bar("self-chat", total=len(episodes) * len(sides), unit="reply") as bar:
        for batch in chunks(episodes, options.batches.batch_size):
            for side in sides:
                winners = engines[side].winners([episode.example(engines[side], side) for episode in batch])
                for episode, winner in zip(batch, winners, strict=True):
                    episode.turns.append(winner.text)
                bar.update(len(batch))
            yield batch


def _episodes(options: Options) -> list[_Episode]:
    files, encoding = options.files, options.batches.encoding
    openings = [DEFAULT_OPENING] * options.self_chat.num_episode
    if files.in_file:
        openings = [line for _, line in read_entries(Path(files.in_file), encoding)]
    personas = _personas(Path(files.persona_file), encoding) if files.persona_file else [("", "")]
    if len(personas) > len(openings):
        logger.warning(f"There are {len(openings):,} episodes, so only as many lines of persona_file are used.")
    return [
        _Episode(number, split_turns(opening), pair)
        for number, (opening, pair) in enumerate(zip(openings, cycle(personas), strict=False))
    ]


def _personas(path: Path, encoding: str) -> list[tuple[str, str]]:
    pairs = []
    for number, line in TextFile(path, encoding):
        assistant, _, user = line.rstrip().partition("\t")
        if "\t" in user:
            raise UserError(f"{path}, line {number}: expected at most two personas. Join a persona's items with [SEP].")
        if line.strip():
            pairs.append((assistant.strip(), user.strip()))
    return pairs


def _open_output(plan: Plan) -> ResumableLines | None:
    """None for standard output, or another device."""
    files = plan.options.files
    if not files.out_file or is_device(Path(files.out_file)):
        return None
    inputs = map(Path, filter(None, (files.in_file, files.persona_file)))
    output = ResumableLines(Path(files.out_file), signature_of(plan, inputs))
    output.report("episode")
    if output.path.exists():
        logger.warning(f"{output.path} exists, and will be replaced when this job has finished.")
    return output


def _line(episode: _Episode, count: int, options: Options) -> str:
    is_jsonl = options.files.out_file.removesuffix(".gz").endswith(".jsonl")
    if options.self_chat.out_format == "messages" or (is_jsonl and not options.self_chat.out_format):
        persona = episode.personas[0] or options.records.persona
        return printable_json(messages_line(episode.turns, False, options.records.system_prompt, persona)) + "\n"
    listed = json.dumps([episode.turns], indent=2, ensure_ascii=False).removeprefix("[\n").removesuffix("\n]")
    return "[\n" * (episode.number == 0) + printable_json(listed) + ("\n]\n" if episode.number == count - 1 else ",\n")
