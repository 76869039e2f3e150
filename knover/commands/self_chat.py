"""A model talking to itself, or to another."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING

from knover.commands.signature import signature_of
from knover.common.errors import Findings, Interrupted, UserError, counted
from knover.common.progress import progress_bar
from knover.common.reading import TextFile, read_entries
from knover.common.resumable import ResumableLines
from knover.common.terminal import printable_json
from knover.common.writing import is_device, replacing
from knover.config.jobs import BUILDS_A_MODEL, LIVE_JOBS, RANK_JOBS
from knover.config.options import Options
from knover.config.schema import option
from knover.data.batching import chunks
from knover.data.dataset import Example
from knover.data.dialogue import RowError, Source, split_turns
from knover.data.live import chat_dialogue
from knover.data.transcripts import messages_line
from knover.planning.job_spec import JobSpec, Needs
from knover.planning.option_checks import check_writes_replies
from knover.planning.plan import Plan
from knover.tasks.totals import format_metrics

if TYPE_CHECKING:
    from knover.decoding.engine import ReplyEngine

logger = logging.getLogger(__name__)

DEFAULT_OPENING = "Hi!"
_ASSISTANT, _USER = 0, 1


@dataclass(frozen=True)
class SelfChatOptions:
    """Self-chat"""

    num_episode: int = option(10, "Episodes that open with Hi!", when={"in_file": ""}, at_least=1)
    num_turn: int = option(10, "Exchanges in an episode, of two replies each.", at_least=1)
    partner_init_params: str = option(
        "", "Another model: in self-chat for the side that opens, and in the server for A/B votes.", is_input_path=True
    )
    in_file: str = option("", "One opening line for each episode.", is_input_path=True)
    persona_file: str = option(
        "",
        "Personas, used by the episodes in turn. A line has the assistant's and, after a tab, the user's.",
        is_input_path=True,
    )
    out_file: str = option("", "Where the episodes go. Unset: they are printed.", is_output_path=True)
    out_format: str = option(
        "",
        "json is Knover's list of lists, and messages is JSON Lines that can be trained on. "
        "Unset: messages for a .jsonl out_file or with documents, and otherwise json.",
        choices=("json", "messages"),
    )


@dataclass
class _Episode:
    number: int
    turns: list[str]
    personas: tuple[str, str]
    """The persona of the assistant, who replies first, and that of the user."""
    sources: dict[int, Sequence[Source]] = field(default_factory=dict)
    """With documents: those of the assistant's replies, by their indices in `turns`."""

    def example(self, engine: "ReplyEngine", side: int) -> Example:
        dialogue = chat_dialogue(self.turns, self.personas[side])
        if side == _USER:  # who has not read the documents
            dialogue = replace(dialogue, sources=())
        try:
            return engine.example(dialogue, self.number)[0]
        except RowError as error:
            raise UserError(f"Episode {self.number + 1}: {error}") from None


def run(plan: Plan) -> None:
    from knover.commands.building import build_generator, report_cuts
    from knover.evaluation.episodes import episode_figures, parse_episodes, read_episodes

    options, episodes = plan.options, _episodes(plan.options)
    task = build_generator(plan)
    partner = build_generator(plan.partner, beside=task) if plan.partner else task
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
            if task.ranks.is_first and not options.of(SelfChatOptions).out_file:
                print(*lines, sep="", end="", flush=True)
    except (KeyboardInterrupt, Interrupted):
        if output:
            logger.info(f"{output.partial} keeps {counted(output.count, 'episode')}. Run the job again to continue.")
        raise
    for side in dict.fromkeys((task, partner)):
        report_cuts(side, side.engine.builder)
    if not task.ranks.is_first:
        return
    if output:
        output.finish()
        logger.info(f"Wrote {counted(output.count, 'episode')} to {output.path}.")
    elif options.of(SelfChatOptions).out_file:
        with replacing(Path(options.of(SelfChatOptions).out_file)) as device:
            device.writelines(shown)
    written = read_episodes(output.path) if output else parse_episodes("".join(shown).split("\n"))
    logger.info(f"[Self-chat] {format_metrics(episode_figures(written, 2 * options.of(SelfChatOptions).num_turn))}")


def _play(episodes: Sequence[_Episode], engines: Sequence["ReplyEngine"], options: Options) -> Iterator[list[_Episode]]:
    """Play the episodes in batches, and yield each batch when it has finished."""
    sides = [_ASSISTANT, _USER] * options.of(SelfChatOptions).num_turn
    for episode in {episode.personas: episode for episode in episodes}.values():  # a persona that is too long fails now
        for side, engine in enumerate(engines if options.of(SelfChatOptions).persona_file else ()):
            episode.example(engine, side)
            engine.builder.clear_counts()  # no reply is made from it
    with progress_bar("self-chat", total=len(episodes) * len(sides), unit="reply") as bar:
        for batch in chunks(episodes, options.batches.batch_size):
            for side in sides:
                examples = [episode.example(engines[side], side) for episode in batch]
                for episode, example, winner in zip(batch, examples, engines[side].winners(examples), strict=True):
                    if side == _ASSISTANT and example.dialogue and example.dialogue.sources is not None:
                        episode.sources[len(episode.turns)] = example.dialogue.sources
                    episode.turns.append(winner.text)
                bar.update(len(batch))
            yield batch


def _episodes(options: Options) -> list[_Episode]:
    files, encoding = options.of(SelfChatOptions), options.batches.encoding
    openings = [DEFAULT_OPENING] * options.of(SelfChatOptions).num_episode
    if files.in_file:
        openings = [line for _, line in read_entries(Path(files.in_file), encoding)]
    personas = _personas(Path(files.persona_file), encoding) if files.persona_file else [("", "")]
    if len(personas) > len(openings):
        logger.warning(f"persona_file has more lines than are used in {counted(len(openings), 'episode')}.")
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
    """Returns None if the output is standard output or another device, which cannot be resumed."""
    files = plan.options.of(SelfChatOptions)
    if not files.out_file or is_device(Path(files.out_file)):
        return None
    inputs = map(Path, filter(None, (files.in_file, files.persona_file)))
    output = ResumableLines(
        Path(files.out_file), signature_of(plan, inputs, without_effect=("batch_size", "mem_efficient"))
    )
    output.report("episode")
    if output.path.exists():
        logger.warning(f"{output.path} exists, and will be replaced when this job has finished.")
    return output


def _out_format(options: Options) -> str:
    own = options.of(SelfChatOptions)
    if own.out_format:
        return own.out_format
    is_jsonl = own.out_file.removesuffix(".gz").endswith(".jsonl")
    return "messages" if is_jsonl or options.retrieval.documents else "json"


def _line(episode: _Episode, count: int, options: Options) -> str:
    if _out_format(options) == "messages":
        persona = episode.personas[_ASSISTANT] or options.records.persona
        line = messages_line(episode.turns, False, options.records.system_prompt, persona, episode.sources)
        return printable_json(line) + "\n"
    listed = json.dumps([episode.turns], indent=2, ensure_ascii=False).removeprefix("[\n").removesuffix("\n]")
    before = "[\n" if episode.number == 0 else ""
    after = "\n]\n" if episode.number == count - 1 else ",\n"
    return before + printable_json(listed) + after


def _check(options: Options, findings: Findings) -> None:
    check_writes_replies(options, findings)
    if options.retrieval.documents and _out_format(options) == "json":
        findings.warnings.append("out_format=json has no place for the sources. To keep them, unset it.")
    for name, entry in (("in_file", "opening"), ("persona_file", "persona")):
        with findings.collecting(), suppress(LookupError):  # planning reports an unknown encoding
            if options[name] and not read_entries(Path(options[name]), options.batches.encoding):
                findings.problems.append(f"{name}: {options[name]} is empty. Write one {entry} on each line.")


SPEC = JobSpec(
    name="self_chat",
    summary="Let a model talk to itself.",
    run=run,
    needs=Needs.TRAINED_MODEL,
    kinds=BUILDS_A_MODEL | RANK_JOBS | LIVE_JOBS,
    prints_result=True,
    options=(SelfChatOptions,),
    also_takes=("batch_size", "encoding"),
    check=_check,
    partner_option="partner_init_params",
)
