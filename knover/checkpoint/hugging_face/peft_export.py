"""Writing LoRA adapters as a folder that peft loads."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from knover.checkpoint.adapter import AdapterCheckpoint
from knover.checkpoint.base import TABLES, Array, Checkpoint
from knover.checkpoint.families.family import Json
from knover.checkpoint.hugging_face.export import HubLayout, write_tokenizer
from knover.checkpoint.hugging_face.folder import HuggingFaceFolder
from knover.checkpoint.hugging_face.peft_folder import PEFT_CONFIG, PEFT_PREFIX, PEFT_WEIGHTS
from knover.checkpoint.hugging_face.tensor_files import TORCH_METADATA, cast
from knover.checkpoint.manifest import write_json
from knover.checkpoint.native import write_tensors
from knover.data.tokenizers.base import Tokenizer


def write_adapters(
    folder: Path, checkpoint: AdapterCheckpoint, merged: Checkpoint, layout: HubLayout, tokenizer: Tokenizer
) -> None:
    """`merged` supplies the weights that were trained whole."""
    lora, family = checkpoint.lora_options, layout.family
    tensors: dict[str, Array] = {}
    ranks: dict[str, int] = {}  # by module
    saved_modules: set[str] = set()
    joined = layout.joined_weights()
    for full_name, names in joined.items():
        module = full_name.rpartition(".")[0]
        if any(checkpoint.is_trained_whole(name) for name in names):
            tensors[full_name] = layout.to_hub({name: merged.weight(name) for name in names})
            saved_modules.add(module.partition(".")[0] if layout.tensors[names[0]].is_in_head else module)
            if names == [TABLES["vocab_size"]] and layout.config.weight_sharing and not family.is_encoder:
                tensors["lm_head.weight"] = tensors[full_name]  # peft keeps a copy of each tied module
                saved_modules.add("lm_head")
        elif any(_matrix(name, "lora_a") in checkpoint.shapes for name in names):
            lora_a, lora_b = _joined_adapters(checkpoint, names)
            tensors[f"{module}.lora_A.weight"], tensors[f"{module}.lora_B.weight"] = lora_a.T, lora_b.T
            ranks[module] = lora_a.shape[1]

    larger_ranks = {module.rpartition(".")[2]: rank for module, rank in ranks.items() if rank != lora.lora_rank}
    base_name, revision = checkpoint.reference()
    config: Json = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if family.is_encoder else "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "revision": None if Path(base_name).is_absolute() else revision,
        "inference_mode": True,
        "r": lora.lora_rank,
        "lora_alpha": lora.lora_alpha,
        "lora_dropout": lora.lora_dropout,
        "bias": "none",
        "target_modules": _target_modules(ranks, [name.rpartition(".")[0] for name in joined]),
        "rank_pattern": larger_ranks,
        "alpha_pattern": {name: lora.lora_alpha * rank / lora.lora_rank for name, rank in larger_ranks.items()},
        "modules_to_save": sorted(saved_modules) or None,
        "fan_in_fan_out": not layout.tensors["transformer.layers.0.attention.output.weight"].is_transposed,
    }
    folder.mkdir()
    write_json(folder / PEFT_CONFIG, config)
    if family.is_encoder or checkpoint.has_added_tokens:  # peft keeps neither the labels nor the number of tokens
        write_json(folder / "config.json", layout.hub_config)
    # A RoBERTa base has one segment embedding. Our two frozen copies of it are equal, so it needs no segment ids.
    base_config = checkpoint.base.hub_config if isinstance(checkpoint.base, HuggingFaceFolder) else {}
    write_tokenizer(
        folder, tokenizer, with_segment_ids=base_config.get("type_vocab_size", layout.config.type_vocab_size) > 1
    )
    stored = {PEFT_PREFIX + name: cast(tensor, "float32", name) for name, tensor in tensors.items()}
    write_tensors(folder / PEFT_WEIGHTS, stored, TORCH_METADATA)


def _matrix(weight_name: str, matrix: str) -> str:
    return f"{weight_name.removesuffix('.weight')}.{matrix}"


def _joined_adapters(checkpoint: Checkpoint, names: list[str]) -> tuple[Array, Array]:
    """One adapter, [inputs, rank] and [rank, outputs], for weights that lie side by side in one tensor.

    Its rank is the sum of theirs, and its second matrix is block-diagonal, so it computes exactly what they do.
    """
    total_outputs = sum(checkpoint.shapes[name][1] for name in names)
    first_matrices, second_matrices = [], []
    start = 0
    for name in names:
        end = start + checkpoint.shapes[name][1]
        if _matrix(name, "lora_a") in checkpoint.shapes:
            first_matrices.append(checkpoint.weight(_matrix(name, "lora_a")))
            lora_b = checkpoint.weight(_matrix(name, "lora_b"))
            second_matrices.append(np.pad(lora_b, ((0, 0), (start, total_outputs - end))))
        start = end
    return np.concatenate(first_matrices, axis=1), np.concatenate(second_matrices, axis=0)


def _target_modules(adapted: Collection[str], modules: Collection[str]) -> list[str]:
    """The usual short names, such as q_proj, if they select exactly the adapted modules. Otherwise the full names."""
    short_names = {module.rpartition(".")[2] for module in adapted}
    selected = {module for module in modules if module.rpartition(".")[2] in short_names}
    return sorted(short_names) if selected == set(adapted) else list(adapted)
