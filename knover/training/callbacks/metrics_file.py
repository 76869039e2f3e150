"""save_path/metrics.jsonl: a line for each logged step and each validation."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from knover.common.writing import explaining_write_errors, metrics_json, replacing
from knover.training.trainer import Callback, Trainer


class MetricsFile(Callback):
    def __init__(self, trainer: Trainer, continues: bool) -> None:
        super().__init__(trainer)
        self._path = Path(self.options.run.save_path) / "metrics.jsonl"
        self._continues = continues

    def on_start(self, resources: ExitStack) -> None:
        """Drop the lines that this run will write again."""
        with replacing(self._path) as kept:
            if self._continues and self._path.exists():
                with self._path.open(encoding="utf-8", errors="replace") as lines:
                    kept.writelines(filter(self._is_already_done, lines))

    def on_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        with explaining_write_errors(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(metrics_json({"step": self.state.step, "split": split, **metrics}) + "\n")

    def _is_already_done(self, line: str) -> bool:
        """Whether the line is of a step or a validation that the resumed run will not repeat."""
        try:
            entry = json.loads(line)
            step, split = int(entry["step"]), entry["split"]
        except (ValueError, KeyError, TypeError):  # a kill can tear the last line
            return False
        is_done = split == "train" or self.state.validated_step == step
        return line.endswith("\n") and (step < self.state.step or (step == self.state.step and is_done))
