"""The files that sentence-transformers keeps beside a model: its pooling, normalisation, prompts and length limit."""

import json
from pathlib import Path
from typing import Any

from knover.checkpoint.hugging_face.hub import HubModel
from knover.checkpoint.manifest import write_json
from knover.common.errors import UserError
from knover.common.reading import read_json_object
from knover.config.embedding_options import EmbeddingOptions, check_pooling
from knover.config.model_config import ModelConfig

MODULES = "modules.json"
_TRANSFORMER_SETTINGS, _MODEL_SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"
# Older releases have a switch for each mode. They concatenate in this order.
_POOLING_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_PASSAGE_PROMPT_NAMES = ("document", "passage", "corpus")
_NO_LIMIT = 10**9  # transformers writes a huge number for a tokenizer without a limit


def read_modules(folder: Path) -> list[tuple[str, str]]:
    """Each module's class name and subfolder. Empty for a folder that sentence-transformers did not write."""
    if not (folder / MODULES).is_file():
        return []
    try:
        modules = json.loads((folder / MODULES).read_text(encoding="utf-8-sig"))
        return [(module["type"].rpartition(".")[2], Path(module["path"]).name) for module in modules]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{folder / MODULES} is damaged. Download it again.") from None


def read_embedding_options(folder: Path, hub: HubModel | None) -> dict[str, Any]:
    """The values of EmbeddingOptions that the folder gives. Empty if it is a plain transformers model."""
    if hub:
        hub.fetch([MODULES])
    modules = read_modules(folder)
    if not modules:
        return {}
    kinds = [kind for kind, _ in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise UserError(
            f"{hub.repository if hub else folder} has the modules {', '.join(kinds)}, and only Transformer, Pooling "
            "and Normalize are implemented. Use another sentence encoder."
        )
    pooling_file = f"{modules[1][1]}/config.json"
    if hub and not (folder / pooling_file).is_file():
        hub.fetch([_TRANSFORMER_SETTINGS, _MODEL_SETTINGS])
        hub.fetch([pooling_file])  # last, since it marks the download as complete

    def read_if_there(name: str) -> dict[str, Any]:
        return read_json_object(folder / name) if (folder / name).is_file() else {}

    pooling = read_json_object(folder / pooling_file)
    transformer, model = read_if_there(_TRANSFORMER_SETTINGS), read_if_there(_MODEL_SETTINGS)
    prompts = {name: text for name, text in (model.get("prompts") or {}).items() if text}
    max_length = transformer.get("max_seq_length") or read_if_there("tokenizer_config.json").get("model_max_length")
    return {
        "pooling": _pooling_modes(pooling, folder / pooling_file),
        "normalize_embeddings": "Normalize" in kinds,
        "embedding_size": model.get("truncate_dim") or 0,
        "max_text_len": int(max_length) if max_length and max_length < _NO_LIMIT else 0,
        "query_prompt": prompts.get("query", ""),
        "passage_prompt": next((prompts[name] for name in _PASSAGE_PROMPT_NAMES if name in prompts), ""),
        "text_prompt": prompts.get(model.get("default_prompt_name"), ""),
        "pool_prompt": pooling.get("include_prompt", True),
        "lower_case_texts": bool(transformer.get("do_lower_case")),
    }


def _pooling_modes(settings: dict[str, Any], path: Path) -> str:
    modes = settings.get("pooling_mode") or [mode for key, mode in _POOLING_SWITCHES.items() if settings.get(key)]
    text = modes if isinstance(modes, str) else ",".join(map(str, modes)) or "mean"
    try:
        check_pooling(text)
    except ValueError as error:
        raise UserError(f"{path}: pooling_mode: {error} Use another sentence encoder.") from None
    return text


def write_embedding_options(folder: Path, options: EmbeddingOptions, config: ModelConfig) -> None:
    """Make a transformers folder one that sentence-transformers loads with the same results."""
    subfolders = {"Transformer": "", "Pooling": "1_Pooling"}
    if options.normalize_embeddings:
        subfolders["Normalize"] = "2_Normalize"
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(subfolders.items())
    ]
    (folder / MODULES).write_text(json.dumps(modules, indent=2) + "\n")
    (folder / "1_Pooling").mkdir()
    modes = options.pooling.split(",")
    pooling = {"word_embedding_dimension": config.hidden_size, "include_prompt": options.pool_prompt}
    write_json(folder / "1_Pooling" / "config.json", pooling | {"pooling_mode": modes if modes[1:] else modes[0]})
    positions = config.max_position_embeddings
    max_length = min(options.max_text_len or positions, positions)
    write_json(
        folder / _TRANSFORMER_SETTINGS, {"max_seq_length": max_length, "do_lower_case": options.lower_case_texts}
    )
    settings = {
        "prompts": {"query": options.query_prompt, "document": options.passage_prompt, "text": options.text_prompt},
        "default_prompt_name": "text" if options.text_prompt else None,
        "truncate_dim": options.embedding_size or None,
    }
    write_json(folder / _MODEL_SETTINGS, settings)
