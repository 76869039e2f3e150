"""A tiny model is trained, resumed and decoded in each precision, by the same code as any job."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from knover.checkpoint.native import NativeCheckpoint
from knover.commands.doctor.check import Check, Result
from knover.commands.doctor.kernels import why_unavailable
from knover.common.errors import Findings
from knover.common.lock import FolderLock
from knover.common.paths import BUNDLED
from knover.config.jobs import all_jobs
from knover.config.schema import as_text
from knover.planning.plan import make_plan
from knover.planning.sources import read_sources

_PRECISIONS: dict[str, dict[str, bool]] = {"float32": {}, "float16": {"fp16": True}, "bfloat16": {"bf16": True}}
_STEPS = 60
CONTEXTS = ("how are you ?", "what time is it ?", "where is the book ?", "do you like tea ?")
REPLIES = ("very well .", "it is ten .", "on the table .", "yes , i do .")
# As in today's chat models, with a head size that the fused attention takes.
ARCHITECTURE = {
    "hidden_size": 64,
    "inner_hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 1001,
    "max_position_embeddings": 256,
    "type_vocab_size": 2,
    "position_type": "rotary",
    "norm_type": "rms_norm",
    "gated_mlp": True,
    "hidden_act": "silu",
    "hidden_dropout_prob": 0.02,
    "attention_probs_dropout_prob": 0,
    "initializer_range": 0.05,
    "pre_encoder_cmd": "d",
    "preprocess_cmd": "n",
    "postprocess_cmd": "da",
}
NEW_MODEL: dict[str, Any] = {
    "model": "UnifiedTransformer",
    "vocab_path": BUNDLED / "package" / "dialog_en" / "vocab.txt",
    "spm_model_file": BUNDLED / "package" / "dialog_en" / "spm.model",
}


def job_checks(folder: Path) -> Iterator[Check]:
    for dtype, options in _PRECISIONS.items():
        if why_skipped := why_unavailable(dtype):
            yield Check(f"{dtype}: jobs", partial(Result, False, ""), why_skipped)
            continue
        whole = _TinyJob(folder / dtype, options, REPLIES)
        yield Check(f"{dtype}: train", whole.train)
        yield Check(f"{dtype}: resume", whole.resume)
        yield Check(f"{dtype}: decode", partial(whole.decode, backend="paddle"))
        if dtype == "float32":
            yield Check("float32: decode on ONNX Runtime", whole.decode_exported)

        # The adapters must teach that model to give each reply to another context.
        qlora = _TinyJob(folder / f"{dtype}-qlora", options | {"load_in_4bit": True}, REPLIES[::-1], whole.checkpoint)
        yield Check(f"{dtype}: train LoRA on a 4-bit base", qlora.train)
        yield Check(f"{dtype}: decode on a 4-bit base", qlora.decode)


class _TinyJob:
    """It learns four replies by heart. With a `base`, it trains LoRA adapters."""

    def __init__(self, folder: Path, options: dict[str, bool], replies: tuple[str, ...], base: Path | None = None):
        self._folder = folder
        self._options = options
        self._replies = replies
        self._base = base
        self._rows = folder / "rows.tsv"
        self.checkpoint = folder / "whole" / "latest"

    def train(self) -> Result:
        self._folder.mkdir()
        rows = [f"{context}\t{reply}\n" for context, reply in zip(CONTEXTS, self._replies, strict=True)]
        self._rows.write_text("src\ttgt\n" + "".join(rows), "utf-8")
        (self._folder / "tiny.json").write_text(json.dumps(ARCHITECTURE), "utf-8")
        self._train("whole", save_steps=_STEPS - 10)
        lines = (self._folder / "whole" / "metrics.jsonl").read_text("utf-8").splitlines()
        first, last = (json.loads(line)["loss"] for line in (lines[0], lines[-1]))
        return Result(last < first / 4, f"loss {first:.2f} to {last:.2f} in {_STEPS} steps")

    def resume(self) -> Result:
        self._train("resumed", init_checkpoint=self._folder / "whole" / f"step_{_STEPS - 10}")
        whole, resumed = NativeCheckpoint(self.checkpoint), NativeCheckpoint(self._folder / "resumed" / "latest")
        difference = np.max([np.abs(whole.weight(name) - resumed.weight(name)).max() for name in whole.shapes])
        if difference == 0:
            return Result(True, "the same bits as without the break")
        return Result(False, f"weights differ by up to {difference:.0e}")

    def decode(self, **options: Any) -> Result:
        output = self._folder / "replies"
        options = {"init_params": self.checkpoint, "topk": 1, "max_dec_len": 12, **self._options, **options}
        run_job("infer", infer_file=self._rows, save_path=output, **options)
        replies = (output / "inference_output.txt").read_text("utf-8").splitlines()
        num_right = sum(found == learnt for found, learnt in zip(replies, self._replies, strict=True))
        return Result(num_right == len(replies), f"{num_right} of {len(replies)} replies as learnt")

    def decode_exported(self) -> Result:
        """From an export, so that nothing is left in the user's cache of converted models."""
        run_job("save_inference_model", init_params=self.checkpoint, inference_model_path=self._folder / "onnx")
        return self.decode(init_params=self._folder / "onnx")

    def _train(self, name: str, **options: Any) -> None:
        if self._base:
            options |= {"init_params": self._base, "lora_rank": 8, "use_recompute": True}
        else:
            options |= NEW_MODEL | {"config_path": self._folder / "tiny.json"}
        options |= {"max_steps": _STEPS, "learning_rate": 0.005, "log_steps": 1, "deterministic": True}
        run_job(
            "train", train_file=self._rows, do_eval=False, save_path=self._folder / name, **self._options, **options
        )


def as_flags(options: dict[str, Any]) -> list[str]:
    return [f"--{name}={as_text(value)}" for name, value in options.items()]


def run_job(job: str, **options: Any) -> None:
    findings, lock = Findings(), FolderLock()
    try:
        plan = make_plan(job, read_sources(job, as_flags(options), {}, findings), lock, findings)
        if options.get("save_path"):
            lock.acquire(options["save_path"])
        all_jobs()[job].run(plan)
    finally:
        lock.release()
