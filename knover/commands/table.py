"""Every job and tool. A new one is a module beside this file with a `SPEC`, and a line here."""

import importlib

from knover.config.jobs import JOBS, RUN_MODES

__all__ = ["JOBS"]

for _name in (
    "train",
    "evaluate",
    "infer",
    "interact",
    "self_chat",
    "run_server",
    "load",
    "save_inference_model",
    "pre_tokenize",
    "pre_numericalize",
    "merge_lora",
    "export_hf",
    "export_peft",
    "export_gguf",
    "expand_embedding",
    "build_tokenizer",
    "split_data",
    "convert_data",
    "score_replies",
    "compare",
    "report",
    "fit_ranking",
    "doctor",
):
    JOBS[_name] = importlib.import_module(f"knover.commands.{_name}").SPEC
    if JOBS[_name].run:
        RUN_MODES.append(_name)
