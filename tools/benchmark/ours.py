"""Our side of the speed benchmark: a job's own plan, engine and trainer."""

import dataclasses
import json
from itertools import islice
from pathlib import Path
from typing import Any

from knover.common.errors import Findings
from knover.common.lock import FolderLock
from knover.config.schema import as_text
from knover.data.batch import Batch
from knover.data.dataset import Example
from knover.data.dialogue import Dialogue
from knover.data.record import Record
from knover.launch.main import main
from knover.planning.plan import Plan, make_plan
from knover.planning.sources import read_sources
from knover.runtime import device
from tools.benchmark import workloads as w


def prepare(work: str, files: w.Files) -> None:
    """A checkpoint with random weights, or the tokenizer to train with."""
    if work == "train" and not (files.folder / "tokenizer").exists():
        assert files.dailydialog
        corpus = files.dailydialog / "train.tsv.gz"
        assert main("build_tokenizer", _flags(input_file=corpus, save_path=files.folder / "tokenizer")) == 0
    if work not in ("sample", "beam", "rerank", "plato", "plato_reply") or _checkpoint(work, files).exists():
        return
    shipped = w.ROOT / "package" / "dialog_en"
    pieces = [line.split("\t")[0] for line in (shipped / "vocab.txt").read_text().splitlines()]
    pieces += [f"filler{number}" for number in range(len(pieces), w.LARGE["vocab_size"])]
    (files.folder / "vocab.txt").write_text("\n".join(pieces) + "\n")
    (files.folder / "row.tsv").write_text("src\ttgt\nHi!\tHello.\n")
    options = _flags(
        model={"rerank": "NSPModel", "plato": "Plato", "plato_reply": "Plato"}.get(work, "UnifiedTransformer"),
        **{"latent_position": "reply"} if work == "plato_reply" else {},
        config_path=shipped / "24L.json",
        vocab_path=files.folder / "vocab.txt",
        spm_model_file=shipped / "spm.model",
        train_file=files.folder / "row.tsv",
        valid_file=files.folder / "row.tsv",
        lr=1e-4,
        max_steps=1,
        save_checkpoint=False,
        save_path=_checkpoint(work, files).parent,
    )
    assert main("train", options) == 0


def start(work: str, variant: str, files: w.Files) -> w.Round:
    device.start()
    if work in w.TRAININGS:
        return _trainer(work, files)
    from knover.commands.building import build_task

    options: dict[str, Any] = {"quantization": variant} if variant.startswith("int") else {"backend": variant}
    if variant == "samples":  # what Plato's latent values are compared with
        work, options = "sample", {}
    if work == "rerank":
        options |= {"init_params": _checkpoint("sample", files), "nsp_init_params": _checkpoint(work, files)}
        return _reranking(build_task(plan("interact", **options)))
    length = w.GREEDY_TOKENS if work in w.CHAT_MODELS else w.REPLY_TOKENS
    strategy: dict[str, Any] = {
        "sample": {"topk": w.TOP_K, "num_samples": w.CANDIDATES},
        "beam": {"decoding_strategy": "beam_search", "beam_size": w.BEAMS},
    }.get(work, {"topk": 1})  # type: ignore[assignment]
    model = w.CHAT_MODELS.get(work) or _checkpoint(work, files)
    # After random tokens a model repeats itself, which prompt lookup would guess, unlike in a real reply.
    options |= strategy | {"prompt_lookup": False}
    task: Any = build_task(plan("interact", init_params=model, min_dec_len=length, max_dec_len=length, **options))
    expected = {"beam": w.BEAMS, **dict.fromkeys(w.CHAT_MODELS, 1)}.get(work, w.CANDIDATES)

    def reply(seed: int) -> None:
        count = w.CONTEXT_TOKENS
        record = Record(w.random_ids(seed, count), [0] * (count - 1) + [1], list(range(count)), None, count - 1)
        (candidates,) = task.engine.candidates([Example(seed, record)])
        assert [len(candidate.token_ids) for candidate in candidates] == [length] * expected

    return reply


def _reranking(task: Any) -> w.Round:
    def turn(seed: int, tokens: int) -> Any:
        return task.tokenizer.turn_of(w.random_ids(seed, tokens - 2), None)  # BOS and EOS are added

    def rerank(seed: int) -> None:
        dialogue = Dialogue((turn(seed, w.CONTEXT_TOKENS),))
        replies = [turn(100 * seed + number, w.REPLY_TOKENS) for number in range(w.CANDIDATES)]
        pair = task.reranker.builder.build(dataclasses.replace(dialogue, reply=replies[0]))
        assert len(pair) == w.CONTEXT_TOKENS + w.REPLY_TOKENS
        assert len(set(task.reranker.scores(dialogue, replies))) > 1

    return rerank


def _trainer(work: str, files: w.Files) -> w.Round:
    from knover.commands.train import trainer_for

    assert files.dailydialog
    (files.folder / "small.json").write_text(json.dumps(w.SMALL))
    model: dict[str, Any] = {"init_params": w.CHAT_MODEL, "lora_rank": w.LORA_RANK}
    if work == "train":
        model = {
            "model": "UnifiedTransformer",
            "config_path": files.folder / "small.json",
            "vocab_path": files.folder / "tokenizer" / "vocab.txt",
            "spm_model_file": files.folder / "tokenizer" / "spm.model",
        }
    size = w.TRAININGS[work]
    trainer = trainer_for(
        plan(
            "train",
            **model,
            train_file=files.dailydialog / "train.tsv.gz",
            valid_file=files.dailydialog / "valid.tsv.gz",
            in_tokens=True,
            batch_size=size.batch_tokens,
            lr=1e-4,
            save_path=files.folder / work,
        )
    )
    groups = list(islice(trainer.stream, size.steps))
    dumped = [ids_and_labels(trainer.task.batch(examples, for_training=True)) for examples in groups]
    files.batches(work).write_text(json.dumps(dumped))

    def train(_seed: int) -> None:
        for examples in groups:
            assert not trainer.stepper([trainer.task.batch(examples, for_training=True)], trainer.state).skipped
            trainer.state.step += 1

    return train


def ids_and_labels(batch: Batch) -> list[list[tuple[int, int]]]:
    """A batch for a peer: each sequence's token ids, each with its label or -100."""
    labels = dict(zip(batch.label_places.tolist(), batch.label_ids.tolist(), strict=True))
    rows = map(range, batch.sequences.starts, batch.sequences.ends)
    ids = batch.sequences.token_ids.tolist()
    return [[(ids[place], labels.get(place, -100)) for place in row] for row in rows]


def _checkpoint(work: str, files: w.Files) -> Path:
    return files.folder / ("sample" if work == "beam" else work) / "latest"


def _flags(**options: object) -> list[str]:
    return [f"--{name}={as_text(value)}" for name, value in options.items()]


def plan(job: str, **options: object) -> Plan:
    findings = Findings()
    return make_plan(job, read_sources(job, _flags(**options), {}, findings), FolderLock(), findings)
