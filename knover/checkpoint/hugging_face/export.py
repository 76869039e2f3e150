"""Writing a model as a folder that transformers loads."""

import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers

from knover.checkpoint.base import Array, Checkpoint
from knover.checkpoint.families.encoder import label_entries
from knover.checkpoint.families.family import Family, HubTensor, Json
from knover.checkpoint.families.table import FAMILIES, translate
from knover.checkpoint.hugging_face.tensor_files import cast, placeholder, write_shards
from knover.checkpoint.manifest import write_json
from knover.common.errors import UserError, some_of
from knover.config.model_config import ModelConfig
from knover.data.tokenizers.base import Tokenizer
from knover.data.tokenizers.hugging_face import HuggingFaceTokenizer

logger = logging.getLogger(__name__)

_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


@dataclass(frozen=True)
class HubLayout:
    """One of our models as transformers would hold it."""

    family: Family
    config: ModelConfig
    hub_config: Json
    tensors: dict[str, HubTensor]
    """By our names: the weights that the model has and that are exported."""

    def joined_weights(self) -> dict[str, list[str]]:
        """For each tensor, by its full name, our weights that it holds side by side. Most hold one."""
        joined = defaultdict(list)
        for name, tensor in self.tensors.items():
            joined[self.family.full_name(tensor)].append(name)
        return dict(joined)

    def to_hub(self, weights: Mapping[str, Array]) -> Array:
        """One tensor, from our weights that it holds."""
        tensor = self.tensors[next(iter(weights))]
        parts = list(weights.values())
        values = np.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]
        if tensor.conversion:
            values = tensor.conversion.to_hub(values)
        return values.T if tensor.is_transposed else values


def hub_layout(weights: Checkpoint, config: ModelConfig, tokenizer: Tokenizer, labels: Sequence[str]) -> HubLayout:
    """Find the family that can express the model. `labels` are an encoder's: a reranker has one."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        raise UserError(
            f"{weights} cannot be exported: only a model that began as a Hugging Face model can. "
            "save_inference_model writes any model as ONNX."
        )
    common: Json = {f"{role}_id": tokenizer.special_token_id(role) for role in ("bos_token", "pad_token")}
    common["eos_token_id"] = tokenizer.eos_id
    is_encoder = tokenizer.record_style == "pair"
    if is_encoder:
        common |= label_entries(labels)

    families = [family for family in FAMILIES.values() if family.is_encoder == is_encoder]
    # A model that does not record its family goes to the first that fits it.
    families = [family for family in families if family.model_type == config.hub_family] or families
    attempts = []
    for family in families:
        hub_config = {"model_type": family.model_type, "architectures": [family.class_name()], **common}
        family.write_config(config, hub_config)
        try:
            lost = _lost_keys(config, hub_config)
        except UserError:  # the family does not allow these settings at all
            continue
        if not lost:
            return HubLayout(family, config, hub_config, _exported(family.tensors(config, hub_config), weights))
        attempts.append(lost)
    lost = min(attempts, key=len, default=["architecture"])
    target = families[0].class_name() if len(families) == 1 else "transformers"
    raise UserError(f"{weights} cannot be exported: {target} has no place for its {some_of(lost)}.")


def _lost_keys(config: ModelConfig, hub_config: Json) -> list[str]:
    """The settings that would be different if the hub's config were read back. They would change the logits."""
    translation = translate(hub_config, "config.json")
    lost = config.differences(translation.model_config("config.json"))
    if config.use_role:
        lost.append("use_role")
    if not translation.family.is_encoder and config.context_attention != "causal":
        lost.append("context_attention")
    return lost


def _exported(tensors: dict[str, HubTensor], weights: Checkpoint) -> dict[str, HubTensor]:
    left_out = [name for name in weights.shapes if name not in tensors]
    if misplaced := [name for name in left_out if name.startswith("transformer.")]:
        raise UserError(f"{weights} cannot be exported: transformers has no place for {some_of(misplaced)}.")
    if "latent.embedding" in left_out:  # unlike a head, it is an input of every reply that the model has learnt
        raise UserError(
            f"{weights} cannot be exported: transformers has no place for Plato's latent values. "
            "save_inference_model writes it as ONNX."
        )
    if left_out:
        logger.info(f"Left out, as the exported model has no such head: {some_of(left_out)}.")
    return {name: tensor for name, tensor in tensors.items() if name in weights.shapes}


def write_model(
    folder: Path, layout: HubLayout, weights: Checkpoint, tokenizer: Tokenizer, dtype: str, max_shard_size: str
) -> None:
    folder.mkdir()
    write_json(folder / "config.json", layout.hub_config | {"torch_dtype": dtype})
    write_tokenizer(folder, tokenizer, with_segment_ids=layout.config.type_vocab_size > 0)
    joined = layout.joined_weights()
    sizes = {}
    for full_name, names in joined.items():
        if len(names) == 1:  # a conversion may change the shape
            size = layout.to_hub({names[0]: placeholder(weights.shapes[names[0]])}).size
        else:
            size = sum(placeholder(weights.shapes[name]).size for name in names)
        sizes[full_name] = size * _BYTES[dtype]

    def tensor_of(full_name: str) -> Array:
        return cast(layout.to_hub({name: weights.weight(name) for name in joined[full_name]}), dtype, full_name)

    write_shards(folder, sizes, max_shard_size, tensor_of)


def write_tokenizer(folder: Path, tokenizer: Tokenizer, with_segment_ids: bool) -> None:
    """Write the tokenizer so that transformers gives the ids that the model was trained on."""
    for file in tokenizer.files.values():
        (folder / file.name).write_bytes(file.content)
    settings = json.loads(tokenizer.files["settings"].content)
    # A family's own tokenizer class would replace the rules in tokenizer.json with its own.
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    settings.pop("auto_map", None)
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    if with_segment_ids:
        settings["model_input_names"].insert(1, "token_type_ids")
    write_json(folder / "tokenizer_config.json", settings)

    if tokenizer.record_style == "pair":  # we frame every encoder's pairs as BERT does, which RoBERTa's does not
        path = str(folder / tokenizer.files["vocab_path"].name)
        definition = tokenizers.Tokenizer.from_file(path)
        first, separator = tokenizer.pieces_of([tokenizer.bos_id, tokenizer.eos_id])
        definition.post_processor = tokenizers.processors.TemplateProcessing(
            single=[first, "$A", separator],
            pair=[first, "$A", separator, "$B:1", f"{separator}:1"],
            special_tokens=[(first, tokenizer.bos_id), (separator, tokenizer.eos_id)],
        )
        definition.save(path)
