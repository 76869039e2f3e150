"""The files that PaddleNLP keeps beside a model's weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from knover.common.paths import BUNDLED
from knover.data.words import is_unspaced

_PUBLISHED_JSON = BUNDLED / "package" / "paddle_nlp"
_REPLY_BUDGET = 128
_CHINESE_VOCAB_SIZE = 30000


def options_beside(weights: Path, table_sizes: Mapping[str, int]) -> dict[str, Any]:
    """The options that the weights and their neighbours imply. A file that is not there is left for the user to name.

    A saved folder has config.json, vocab.txt and spm.model. The models were first published as NAME.pdparams,
    NAME-vocab.txt and NAME-spm.model, with their sizes in PaddleNLP's code; package/paddle_nlp has those.
    """
    folder, name = weights.parent, weights.stem.removesuffix("-luge")  # that model is a fine-tuned 12L-cn
    candidates = {
        "config_path": (_PUBLISHED_JSON / f"{name}.json", folder / "config.json", folder / "model_config.json"),
        "vocab_path": (folder / f"{name}-vocab.txt", folder / "vocab.txt"),
        "spm_model_file": (folder / f"{name}-spm.model", folder / "spm.model"),
    }
    options: dict[str, Any] = {"model": "UnifiedTransformer"}
    for option, paths in candidates.items():
        if path := next(filter(Path.is_file, paths), None):
            options[option] = str(path)
    if "spm_model_file" not in options:  # a recorded tokenizer is a whole one
        options.pop("vocab_path", None)

    if "vocab_path" in options:
        is_chinese = _is_chinese(Path(options["vocab_path"]))
    else:
        is_chinese = table_sizes["vocab_size"] >= _CHINESE_VOCAB_SIZE
    if is_chinese:
        options["tokenizer"] = "JiebaTokenizer"
    if "role_type_size" in table_sizes:  # PLATO-XL, which was trained so
        options |= {"use_role": True, "position_style": "relative"}
    if (positions := table_sizes.get("max_position_embeddings", 0)) >= 2 * _REPLY_BUDGET:
        options["max_src_len"] = positions - _REPLY_BUDGET
    return options


def _is_chinese(vocabulary: Path) -> bool:
    """Whether over a quarter of the tokens have a Chinese character."""
    lines = vocabulary.read_text("utf-8", "replace").split("\n")
    return 4 * sum(any(map(is_unspaced, line)) for line in lines) > len(lines)
