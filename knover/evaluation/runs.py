"""Reading a run's metrics, evaluation rows and self-chats from its folder."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from knover.common.errors import UserError, some_of
from knover.common.reading import TextFile
from knover.evaluation.episodes import read_episodes
from knover.evaluation.provenance import read_provenance
from knover.evaluation.rows import ROWS_FILE, Row, read_rows

_CURVES_FILE = "metrics.jsonl"
_SELF_CHATS = ("self_chat.json", "self_chat.jsonl")


@dataclass(frozen=True)
class Run:
    name: str
    curves: list[dict[str, Any]]
    rows: list[Row]
    self_chats: list[list[str]]
    provenance: dict[str, Any]
    """What was evaluated, and with which settings. Empty if its folder does not say."""


def open_runs(value: str) -> list[Run]:
    """`value` is comma-separated [name:]folder. A run without a name is called after its folder."""
    named = []
    for item in [value] if Path(value).is_dir() else filter(None, map(str.strip, value.split(","))):
        tagged = None if Path(item).is_dir() else re.fullmatch(r"([^/:]+):(.+)", item)
        named.append((tagged[1] if tagged else "", Path(tagged[2] if tagged else item).expanduser()))
    names = [name or folder.resolve().name for name, folder in named]
    names = [str(folder) if names.count(name) > 1 else name for name, (_, folder) in zip(names, named, strict=True)]
    if not named or len(set(names)) < len(names):
        raise UserError("runs must name each run once, as comma-separated [name:]folder.")
    return [_open(name, folder) for name, (_, folder) in zip(names, named, strict=True)]


def open_evaluation(option: str, path: str) -> list[Row]:
    if not (Path(path) / ROWS_FILE).is_file():
        raise UserError(f"{option}: {path} has no {ROWS_FILE}. Name the save_path of an evaluation.")
    return read_rows(Path(path) / ROWS_FILE)


def _open(name: str, folder: Path) -> Run:
    if not folder.is_dir():
        raise UserError(f"runs: there is no folder {folder}. Name the save_path of a job.")
    found = [folder / ROWS_FILE] if (folder / ROWS_FILE).is_file() else sorted(folder.glob(f"*/{ROWS_FILE}"))
    if len(found) > 1:
        raise UserError(f"runs: {folder} has several evaluations. Name one: {some_of(str(p.parent) for p in found)}.")
    homes = [folder, folder.resolve().parent] if _evaluates_its_parent(folder) else [folder]
    home = next((home for home in homes if (home / _CURVES_FILE).is_file()), folder)
    chats = next((home / name for name in _SELF_CHATS if (home / name).is_file()), None)
    rows, provenance = [], {}
    if found:
        rows, provenance = read_rows(found[0]), read_provenance(found[0].parent)
    run = Run(name, _curves(home / _CURVES_FILE), rows, read_episodes(chats) if chats else [], provenance)
    if not (run.curves or run.rows or run.self_chats):
        raise UserError(f"runs: {folder} has no {_CURVES_FILE} and no {ROWS_FILE}. Name the save_path of a job.")
    return run


def _evaluates_its_parent(folder: Path) -> bool:
    """Whether the folder evaluates a checkpoint beside it. The recorded paths tell that even after a move."""
    conf = folder / "resolved_evaluate.conf"
    settings = dict(line.partition("=")[::2] for _, line in TextFile(conf)) if conf.is_file() else {}
    model, results = (Path(settings.get(name, "").strip("'")) for name in ("init_params", "save_path"))
    return model.is_absolute() and model.parent.resolve() == results.parent.resolve()


def _curves(path: Path) -> list[dict[str, Any]]:
    entries = []
    lines = [(number, line) for number, line in TextFile(path) if line.strip()] if path.is_file() else []
    for number, line in lines:
        try:
            entry = json.loads(line)
            entries.append({**entry, "step": int(entry["step"]), "split": str(entry["split"])})
        except (ValueError, KeyError, TypeError):
            if number != lines[-1][0]:  # a job may be writing the last one
                raise UserError(f"{path}, line {number}: not what training writes. Mend or delete it.") from None
    return entries
