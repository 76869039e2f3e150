"""Knover's variables, joined where it split them for tensor parallelism.

Part r of encoder_layer_0_ffn_fc_0.w_0 is the file encoder_layer_0_ffn_fc_0_r.w_0, and its moments are named after it.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from knover.checkpoint.base import Array
from knover.checkpoint.variable_file import VariableFile
from knover.common.errors import UserError

_PART = re.compile(
    r"(?P<layer>\w*encoder_layer_\d+_(?:multi_head_att_[a-z]+_fc|ffn_fc_[01]))_(?P<number>\d{1,4})"
    r"(?P<ending>\.[wb]_0\w*)"
)
# The second matrix of attention and of the feed-forward block is split by its inputs, and the others by their outputs.
_SPLIT_BY_ROWS = re.compile(r"(output_fc|ffn_fc_1)\.w_0")


def group_parts(folder: Path) -> dict[str, list[Path]]:
    """The files of each variable in a folder, in order, under the variable's unsplit name."""
    files: dict[str, list[Path]] = {}
    parts: dict[str, dict[int, Path]] = defaultdict(dict)
    for path in sorted(folder.iterdir()):
        if match := _PART.fullmatch(path.name):
            parts[match["layer"] + match["ending"]][int(match["number"])] = path
        else:
            files[path.name] = [path]
    num_parts = 1 + max((max(numbered) for numbered in parts.values()), default=0)
    for name, numbered in parts.items():
        if name in files:
            raise UserError(f"{folder} has {name} both whole and in parts. Keep the two checkpoints in two folders.")
        if missing := [number for number in range(num_parts) if number not in numbered]:
            raise UserError(
                f"{folder} is split into {num_parts} parts, and lacks {name.replace('.', f'_{missing[0]}.')}. "
                "Copy the files of all the ranks into this one folder."
            )
        files[name] = [numbered[number] for number in range(num_parts)]
    return files


@dataclass(frozen=True)
class Variable:
    name: str
    parts: tuple[VariableFile, ...]

    @classmethod
    def open(cls, name: str, files: list[Path]) -> "Variable":
        if "_pow_acc_" in name:  # every part has the same powers of Adam's betas
            files = files[:1]
        first, *others = map(VariableFile.open, files)
        for part in others:
            if part.shape != first.shape or not part.shape:
                raise UserError(
                    f"{part.path} is {list(part.shape)} and {first.path.name} is {list(first.shape)}, so they are not "
                    "parts of one variable. Copy the checkpoint again, into an empty folder."
                )
        return cls(name, (first, *others))

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.parts[0].shape)
        if len(self.parts) > 1:
            shape[self._axis] *= len(self.parts)
        return tuple(shape)

    def read(self) -> Array:
        if len(self.parts) == 1:
            return self.parts[0].read()
        return np.concatenate([part.read() for part in self.parts], self._axis)

    @property
    def _axis(self) -> int:
        return 0 if _SPLIT_BY_ROWS.search(self.name) else -1
