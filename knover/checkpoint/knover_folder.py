"""Knover's checkpoints: a folder with one file for each variable."""

import pickletools
import re
from pathlib import Path
from typing import Any

from knover.checkpoint.base import SELECTOR, Array, Checkpoint, Reference, digest_of
from knover.checkpoint.split_variables import Variable, group_parts
from knover.common.errors import UserError

MARKER = "word_embedding"
_SCHEDULER = "__lr_scheduler__"
_MAX_SCHEDULER_BYTES = 1 << 16

# Knover's name for each of our modules and weights. {} stands for a layer's number.
_LAYER, _KNOVER_LAYER = "transformer.layers.{}", "encoder_layer_{}"
_LINEARS = {
    **{
        f"{_LAYER}.attention.{part}": f"{_KNOVER_LAYER}_multi_head_att_{part}_fc"
        for part in ("query", "key", "value", "output")
    },
    f"{_LAYER}.mlp.up": f"{_KNOVER_LAYER}_ffn_fc_0",
    f"{_LAYER}.mlp.down": f"{_KNOVER_LAYER}_ffn_fc_1",
    "lm_head.dense": "mask_lm_trans_fc",
    "lm_head": "mask_lm_out_fc",
    "bow_head.dense": "bow_trans_fc",
    "bow_head": "bow_out_fc",
    "latent.pooler": "recognition_fc",
    "nsp_head.pooler": "pooled_fc",
    "nsp_head.classifier": "next_sent_fc",
    "cls_head": "cls_fc",
    "ranking_head": "similarity_fc",
    "selector.pooler": "dual_pool_fc",
}
_NORMS = {
    "transformer.before_layers": "pre_encoder",
    "transformer.after_layers": "post_encoder",
    f"{_LAYER}.before_attention": f"{_KNOVER_LAYER}_pre_att",
    f"{_LAYER}.after_attention": f"{_KNOVER_LAYER}_post_att",
    f"{_LAYER}.before_mlp": f"{_KNOVER_LAYER}_pre_ffn",
    f"{_LAYER}.after_mlp": f"{_KNOVER_LAYER}_post_ffn",
    "lm_head.steps": "mask_lm_trans",
    "bow_head.steps": "bow_trans",
}
_KNOVER_NAMES = {
    "transformer.embeddings.token.weight": MARKER,
    "transformer.embeddings.token_type.weight": "sent_embedding",
    "transformer.embeddings.position.weight": "pos_embedding",
    "transformer.embeddings.role.weight": "role_embedding",
    "transformer.mapping.weight": "emb_hidden_mapping",
    "transformer.mapping.bias": "emb_hidden_mapping_bias",
    "latent.embedding": "latent_embedding",
    "latent.bias": "recognition_bias",
    **{f"{ours}.weight": f"{theirs}.w_0" for ours, theirs in _LINEARS.items()},
    **{f"{ours}.bias": f"{theirs}.b_0" for ours, theirs in _LINEARS.items()},
    **{f"{ours}.norm.weight": f"{theirs}_layer_norm_scale" for ours, theirs in _NORMS.items()},
    **{f"{ours}.norm.bias": f"{theirs}_layer_norm_bias" for ours, theirs in _NORMS.items()},
}
_KNOVER_NAMES |= {
    SELECTOR + ours: theirs.replace("encoder", "dual_encoder") if "encoder" in theirs else f"dual_encoder_{theirs}"
    for ours, theirs in _KNOVER_NAMES.items()
    if ours.startswith("transformer.")
}
_PLATO_POOLER = {"nsp_fc.w_0": "nsp_head.pooler.weight", "nsp_fc.b_0": "nsp_head.pooler.bias"}
_OUR_NAMES = {theirs: ours for ours, theirs in _KNOVER_NAMES.items()} | _PLATO_POOLER
_LAYER_NUMBER = re.compile(r"(?:(?<=transformer\.layers\.)|(?<=encoder_layer_))\d+")
# Optimiser slots, counters and hidden files.
_NOT_A_WEIGHT = re.compile(
    r"^[_.]|_(moment[12]|pow_acc|fp32_master)_\d+$|^(learning_rate|loss_scaling|num_\w+_steps)_\d+$"
)
_LOOKS_LIKE_A_WEIGHT = re.compile(r"\.[wb]_\d+$|_embedding$|_layer_norm_(scale|bias)$")


def _translate(name: str, table: dict[str, str]) -> str | None:
    """Look a name up without its layer's number, and put that number into the result."""
    number = _LAYER_NUMBER.search(name)
    template = table.get(_LAYER_NUMBER.sub("{}", name))
    return template.format(number.group()) if template and number else template


def knover_name(name: str) -> str:
    return _translate(name, _KNOVER_NAMES) or name


class KnoverFolder(Checkpoint):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.options = {}
        self._files = group_parts(path)
        self._variables = {}
        for name, files in self._files.items():
            ours = _translate(name, _OUR_NAMES)
            if ours:
                self._variables[ours] = Variable.open(name, files)
            elif _LOOKS_LIKE_A_WEIGHT.search(name) and not _NOT_A_WEIGHT.search(name):
                # A weight of a part that we lack keeps Knover's name, so that loading can mention it.
                self._variables[name] = Variable.open(name, files)
        self.shapes = {name: variable.shape for name, variable in self._variables.items()}
        self.can_resume = self._slot_name("moment1", MARKER) is not None

    def weight(self, name: str) -> Array:
        return self._variables[name].read()

    def stored_name(self, name: str) -> str:
        return self._variables[name].name if name in self._variables else knover_name(name)

    def training_state(self) -> dict[str, Any]:
        path = self.path / _SCHEDULER
        return {"step": _last_epoch(path), "schedule_origin": 0} if path.exists() else {}

    def training_tensor(self, slot: str, name: str) -> Array | None:
        stored = self.stored_slot_name(slot, name)
        return Variable.open(stored, self._files[stored]).read() if stored else None

    def stored_slot_name(self, slot: str, name: str) -> str | None:
        """The variable that `training_tensor` reads, or None if the folder has none."""
        return self._slot_name("fp32_master" if slot == "weight" else slot, self.stored_name(name))

    def reference(self) -> Reference:
        files = (part.path for variable in self._variables.values() for part in variable.parts)
        return Reference(str(self.path.resolve()), digest_of(files))

    def _slot_name(self, slot: str, variable: str) -> str | None:
        """Pure float16 training names an optimiser slot after the weight's float32 master copy."""
        names = (f"{variable}_{slot}_0", f"{variable}_fp32_master_0_{slot}_0")
        return next((name for name in names if name in self._files), None)


def _last_epoch(path: Path) -> int:
    """The step, which Knover's scheduler calls last_epoch. The file is a pickle, so it is parsed and never run."""
    with path.open("rb") as file:
        data = file.read(_MAX_SCHEDULER_BYTES)
    try:
        operands = [
            operand for code, operand, _ in pickletools.genops(data) if operand is not None and "PUT" not in code.name
        ]
        step = operands[operands.index("last_epoch") + 1]
    except (ValueError, IndexError):
        step = None
    if not isinstance(step, int) or step < 0:
        raise UserError(f"{path} does not hold a step number. Remove it, and set start_step.")
    return step
