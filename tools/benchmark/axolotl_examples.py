"""Counts the Axolotl example files that pass all of training's checks, once their model and data are ours.

Usage: python -m tools.benchmark.axolotl_examples EXAMPLES [--model MODEL] [--verbose]

EXAMPLES is the `examples` folder of Axolotl's repository or source distribution. In each file, the keys that name
the model and the data are replaced, and our model gets the tokens of the file's chat template. Every other key stays
as it is. A second count also replaces a chat_template that we have no copy of, such as falcon_h1, by
tokenizer_default. No file is trained, so what depends on the device, such as `bf16: true`, is not checked.
"""

import argparse
import json
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from knover.common.errors import Findings, UserError
from knover.common.lock import FolderLock
from knover.compat.axolotl.templates import TEMPLATES
from knover.data.templates.named import NAMED_TEMPLATES
from knover.planning.plan import make_plan
from knover.planning.sources import read_sources

MODEL_KEYS = ("revision_of_model", "tokenizer_config", "base_model_config", "lora_model_dir")
DATA_KEYS = ("name", "revision", "data_files")
NUM_ROWS = 200
"""Enough for a slice of 1% to hold two."""


def write_data(entry: dict[str, Any], path: Path, has_preferences: bool) -> None:
    """Dialogues under the field names that a data set's entry expects."""
    names = entry.get("message_property_mappings") or {}
    role = names.get("role") or entry.get("message_field_role") or "role"
    content = names.get("content") or entry.get("message_field_content") or "content"
    with path.open("w") as file:
        for number in range(NUM_ROWS):
            question, answer = f"What follows {number}?", f"{number + 1} does."
            row: dict[str, Any] = {"instruction": question, "input": "", "output": answer}
            if entry.get("type") != "alpaca":
                messages = [{role: "user", content: question}, {role: "assistant", content: answer}]
                row = {entry.get("field_messages") or "messages": messages}
            if has_preferences:
                row[entry.get("field_chosen") or "chosen"] = {role: "assistant", content: answer}
                row[entry.get("field_rejected") or "rejected"] = {role: "assistant", content: "Nothing does."}
                row[entry.get("field_messages") or "messages"] = [{role: "user", content: question}]
            print(json.dumps(row), file=file)


def with_our_model_and_data(config: dict[str, Any], model: str, folder: Path) -> Path:
    config = {key: value for key, value in config.items() if key not in MODEL_KEYS}
    config |= {"base_model": model, "output_dir": str(folder / "output")}
    if config.get("chat_template") in TEMPLATES:  # their model has the template's tokens, and ours may not
        markers = NAMED_TEMPLATES[TEMPLATES[config["chat_template"]]].markers
        config["tokens"] = [*(config.get("tokens") or []), *markers]
    for number, entry in enumerate([*(config.get("datasets") or []), *(config.get("test_datasets") or [])]):
        for key in DATA_KEYS:
            entry.pop(key, None)
        entry["path"] = str(folder / f"data_{number}.jsonl")
        write_data(entry, Path(entry["path"]), has_preferences=bool(config.get("rl") or config.get("reward_model")))
    path = folder / "example.yaml"
    path.write_text(yaml.safe_dump(config))
    return path


def problems_of(path: Path) -> tuple[str, ...]:
    findings, lock = Findings(), FolderLock()
    try:
        sources = read_sources("train", ["--yaml_config", str(path), "--dry_run", "true"], {}, findings)
        make_plan("train", sources, lock, findings)
    except UserError as error:
        return error.problems
    finally:
        lock.release()
    return ()


def cause(problem: str) -> str:
    """The key that a problem names, or else its first words."""
    key = re.search(r", line \d+, ([^\s:)]+)", problem)
    return key[1] if key else re.sub(r"\d+", "N", problem)[:60]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("examples", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--verbose", action="store_true", help="print each refused file's problems")
    args = parser.parse_args()

    total: Counter[str] = Counter()
    accepted: Counter[str] = Counter()
    causes: Counter[str] = Counter()
    accepted_with_own_template: Counter[str] = Counter()
    for path in sorted(args.examples.rglob("*.y*ml")):
        config = yaml.safe_load(path.read_text())
        if "base_model" not in config:  # a cloud provider's settings
            continue
        with tempfile.TemporaryDirectory() as folder:
            problems = remaining = problems_of(with_our_model_and_data(config, args.model, Path(folder)))
            if any("no copy of the template" in problem for problem in problems):
                config["chat_template"] = "tokenizer_default"
                remaining = problems_of(with_our_model_and_data(config, args.model, Path(folder)))
        group = "archived" if "archived" in path.parts else "current"
        total[group] += 1
        accepted[group] += not problems
        accepted_with_own_template[group] += not remaining
        causes.update({cause(problem) for problem in problems})
        if args.verbose and problems:
            print(path, *problems, sep="\n  ")

    for title, counts in (("Accepted", accepted), ("With the model's own template", accepted_with_own_template)):
        groups = ", ".join(f"{group} {counts[group]} of {total[group]}" for group in sorted(total))
        print(f"{title}: {counts.total()} of {total.total()} files ({groups})")
    print("Files refused, by cause (a file can have several):")
    for name, count in causes.most_common():
        print(f"  {count:3}  {name}")


if __name__ == "__main__":
    main()
