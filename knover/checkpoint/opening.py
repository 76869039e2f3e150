"""From the value of init_params to a checkpoint: finding its folder, its format and, for adapters, its base."""

import os
from pathlib import Path

from knover.checkpoint.adapter import AdapterCheckpoint
from knover.checkpoint.base import Checkpoint
from knover.checkpoint.exported import EXPORT_MANIFEST, ExportedModel
from knover.checkpoint.hugging_face.folder import HuggingFaceFolder
from knover.checkpoint.hugging_face.hub import HubModel, find_on_hub, looks_like_a_hub_name
from knover.checkpoint.hugging_face.peft_folder import PEFT_CONFIG, PEFT_WEIGHTS, PeftFolder, peft_base
from knover.checkpoint.hugging_face.tensor_files import WEIGHTS, WEIGHTS_INDEX
from knover.checkpoint.knover_folder import MARKER, KnoverFolder
from knover.checkpoint.manifest import ARCHITECTURE
from knover.checkpoint.native import MANIFEST, NativeCheckpoint
from knover.checkpoint.pdparams.weights import ENDING, PdparamsFile
from knover.common.errors import UserError, some_of

# Each format has one of these.
_MARKER_FILES = (MANIFEST, EXPORT_MANIFEST, MARKER, ARCHITECTURE, PEFT_CONFIG)


def open_checkpoint(option: str, value: str, lora_base: str = "") -> Checkpoint:
    """`option` is where the value came from, for errors."""
    path, hub = _find(option, value)
    if _holds_peft_adapters(path):
        return _open_peft_adapters(path, hub, lora_base)
    return with_its_base(_open_folder(option, path, hub), lora_base)


def with_its_base(checkpoint: Checkpoint, lora_base: str) -> Checkpoint:
    """One of our LoRA checkpoints, joined with its base. Any other checkpoint is returned as it is."""
    if checkpoint.base_reference is None:
        return checkpoint
    name, revision = checkpoint.base_reference
    option = f"The base of {checkpoint}"
    if lora_base:
        option = "lora_base"
        path, hub = _find(option, lora_base)
    elif not os.path.isabs(name):
        hub = _find_on_hub(option, f"{name}@{revision}")
        path = hub.folder
    elif os.path.exists(name):
        path, hub = _find(option, name)
    else:
        raise UserError(
            f"{checkpoint} holds LoRA adapters for {name}, which is gone. Set lora_base to where it is now. "
            "For a reranker or a self-chat partner, give that to merge_lora, and use the merged model."
        )
    return AdapterCheckpoint(checkpoint, _open_folder(option, path, hub))


def _open_peft_adapters(path: Path, hub: HubModel | None, lora_base: str) -> Checkpoint:
    if hub:
        hub.fetch([PEFT_WEIGHTS])
    option = "lora_base" if lora_base else f"The base of {path}"
    try:
        base = _open_folder(option, *_find(option, lora_base or peft_base(path)))
    except UserError as error:
        if lora_base:
            raise
        raise UserError(*error.problems, "Set lora_base to the model that the adapters were trained on.") from None
    if not isinstance(base, HuggingFaceFolder):
        raise UserError(f"{option}: peft's adapters need a Hugging Face model, which {base} is not. Use export_hf.")
    return AdapterCheckpoint(PeftFolder(path, base, hub), base)


def _find(option: str, value: str) -> tuple[Path, HubModel | None]:
    """The folder or .pdparams file that a value names. For a name on the hub, that is in the cache."""
    path = Path(value)
    if not os.path.exists(path) and os.path.isfile(value + ENDING):
        return Path(value + ENDING), None
    if not os.path.exists(path):
        if looks_like_a_hub_name(value):
            hub = _find_on_hub(option, value)
            return hub.folder, hub
        hint = "" if "/" in value else " A model on the hub is named owner/name."
        raise UserError(f"{option}: {path} does not exist. Check the path, or train the model first.{hint}")
    if not path.is_dir() and path.suffix != ENDING:
        raise UserError(
            f"{option}: {path} is a file. Name the checkpoint's folder, or a {ENDING} file; unpack an archive first."
        )
    return path, None


def _find_on_hub(option: str, value: str) -> HubModel:
    try:
        return find_on_hub(value)
    except UserError as error:
        raise UserError(f"{option}: {error}") from None


def _open_folder(option: str, path: Path, hub: HubModel | None) -> Checkpoint:
    if _holds_peft_adapters(path):
        raise UserError(f"{option}: {path} holds adapters, not a whole model. Name the model that they adapt.")
    if hub:
        return HuggingFaceFolder(path, hub)
    if os.path.exists(path / MANIFEST):
        return NativeCheckpoint(path)
    if os.path.exists(path / EXPORT_MANIFEST):
        return ExportedModel(path)
    if os.path.exists(path / MARKER):
        return KnoverFolder(path)
    if weights := _pdparams_at(option, path):
        return PdparamsFile(weights)
    if os.path.isfile(path / ARCHITECTURE):
        if b'"model_type"' in (path / ARCHITECTURE).read_bytes():
            return HuggingFaceFolder(path)
        return NativeCheckpoint(path)  # which reports that it has lost its manifest
    children = [child for child in sorted(path.iterdir()) if not child.name.startswith(".")]
    inside = [str(child) for child in children if any(os.path.exists(child / name) for name in _MARKER_FILES)]
    if inside:
        raise UserError(f"{option}: {path} is not a checkpoint. Choose one of {some_of(inside)}.")
    raise UserError(
        f"{option}: {path} is not a checkpoint. It needs {MANIFEST}, a config.json, a {ENDING} file, or Knover's "
        f"{MARKER}."
    )


def _pdparams_at(option: str, path: Path) -> Path | None:
    """The .pdparams file itself, or the one in a folder that has no weights in safetensors."""
    if path.is_file():
        return path
    if os.path.exists(path / WEIGHTS) or os.path.exists(path / WEIGHTS_INDEX):
        return None
    files = [file for file in sorted(path.glob(f"*{ENDING}")) if not file.name.startswith(".")]
    if len(files) > 1:
        raise UserError(f"{option}: {path} has several checkpoints. Choose one of {some_of(map(str, files))}.")
    return files[0] if files else None


def _holds_peft_adapters(path: Path) -> bool:
    """A whole model may have its adapters' files beside it, after they were merged into it."""
    has_model = os.path.exists(path / WEIGHTS) or os.path.exists(path / WEIGHTS_INDEX)
    return os.path.exists(path / PEFT_CONFIG) and not has_model
