"""What an evaluation was of, and what a reader should know before trusting a comparison of runs."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from knover.common.errors import UserError, counted
from knover.common.reading import read_json_object
from knover.common.writing import replacing
from knover.evaluation.tables import Table

if TYPE_CHECKING:
    from knover.evaluation.runs import Run

_FILE = "evaluation_settings.json"
_FORMAT_VERSION = 1
_MANIFEST = "checkpoint.json"  # it has the checksums of the checkpoint's other files
_FEW_DIALOGUES = 30


def write_provenance(folder: Path, checkpoint: Path | None, settings: Mapping[str, str]) -> None:
    mark = _checkpoint_mark(checkpoint) if checkpoint else None
    content = {"format_version": _FORMAT_VERSION, "checkpoint": mark, "settings": settings}
    with replacing(folder / _FILE) as file:
        file.write(json.dumps(content, indent=2) + "\n")


def read_provenance(folder: Path) -> dict[str, Any]:
    """Empty for replies that were scored without a model, and for the evaluations of release 0.1.0."""
    if not (folder / _FILE).is_file():
        return {}
    content = read_json_object(folder / _FILE)
    if content.get("format_version") != _FORMAT_VERSION:
        raise UserError(f"{folder / _FILE} is damaged, or from a newer knover. Upgrade, or delete that file.")
    return content


def _checkpoint_mark(folder: Path) -> dict[str, str] | None:
    """Where one of our checkpoints is, and a checksum that changes if it is replaced. None for any other folder."""
    if not (folder / _MANIFEST).is_file():
        return None
    return {"path": str(folder.absolute()), "checksum": hashlib.sha256((folder / _MANIFEST).read_bytes()).hexdigest()}


def warnings_about(run: "Run") -> list[str]:
    if not run.rows:
        return [f"{run.name} has no evaluation, so it has no metrics here. Evaluate it with save_path=RUN/evaluation."]
    warnings = []
    if evaluated := run.provenance.get("checkpoint"):
        now = _checkpoint_mark(Path(evaluated["path"]))
        if now and now != evaluated:
            warnings.append(
                f"{run.name} is an evaluation of weights that have since been replaced: {evaluated['path']} now holds "
                "others. Evaluate it again to measure those."
            )
    dialogues = len({row.dialogue for row in run.rows})
    if dialogues < _FEW_DIALOGUES:
        warnings.append(
            f"{run.name} was evaluated on only {counted(dialogues, 'dialogue')}. With fewer than {_FEW_DIALOGUES}, the "
            "intervals themselves are unreliable, and most differences will not be clear."
        )
    return warnings


def settings_table(runs: Sequence["Run"]) -> Table | None:
    """The options in which the runs' evaluations differ. One that applies to only some of the runs is left out."""
    settings: dict[str, dict[str, Any]] = {
        run.name: run.provenance["settings"] for run in runs if "settings" in run.provenance
    }
    if len(settings) < 2:
        return None
    lines = []
    for option in next(iter(settings.values())):
        values = [own.get(option) for own in settings.values()]
        if None not in values and len(set(values)) > 1:
            lines.append([option, *(value or "(unset)" for value in values)])
    if not lines:
        return None
    caption = "A difference in the metrics may come from any of these, and not only from the weights."
    return Table("How do the evaluations differ?", caption, ["setting", *settings], lines, has_long_cells=True)
