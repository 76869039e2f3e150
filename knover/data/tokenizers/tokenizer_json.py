"""A pretrained model's tokenizer.json. For an older folder, one is built from vocab.json and merges.txt."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from knover.common.errors import UserError
from knover.common.reading import read_json_object

TOKENIZER_JSON, VOCAB_JSON, MERGES = "tokenizer.json", "vocab.json", "merges.txt"
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The two files do not say how text is split into words. That follows from the tokenizer's class, or else the model's.
_CLASSES = ("GPT2Tokenizer", "Qwen2Tokenizer", "RobertaTokenizer")
_CLASS_BY_MODEL_TYPE = {
    "gpt2": "GPT2Tokenizer",
    "roberta": "RobertaTokenizer",
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
}
_DEFAULT_SPECIAL_TOKENS = {
    "GPT2Tokenizer": ["<|endoftext|>"],
    "Qwen2Tokenizer": ["<|endoftext|>"],
    "RobertaTokenizer": ["<s>", "</s>", "<unk>", "<pad>", "<mask>"],
}


def find_vocabulary(folder: Path) -> Path | None:
    """The file that vocab_path names for a Hugging Face folder."""
    if (folder / TOKENIZER_JSON).is_file():
        return folder / TOKENIZER_JSON
    if (folder / VOCAB_JSON).is_file() and (folder / MERGES).is_file():
        return folder / VOCAB_JSON
    return None


def read_tokenizer_json(path: Path) -> bytes:
    if path.name != VOCAB_JSON:
        try:
            return path.read_bytes()
        except OSError as error:
            raise UserError(f"vocab_path: cannot read {path} ({error.strerror}). Check the path.") from None
    settings = _read_beside(path, "special_tokens_map.json") | _read_beside(path, "tokenizer_config.json")
    model_type = str(_read_beside(path, "config.json").get("model_type"))
    tokenizer_class = str(settings.get("tokenizer_class") or _CLASS_BY_MODEL_TYPE.get(model_type)).removesuffix("Fast")
    if tokenizer_class not in _CLASSES:
        raise UserError(
            f"{path.parent} has no {TOKENIZER_JSON}, and its tokenizer_class is not one of {', '.join(_CLASSES)}. "
            "Load its tokenizer in transformers, and save_pretrained it there."
        )
    try:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(path), str(path.with_name(MERGES))))
    except Exception as error:  # the library raises nothing more specific
        raise UserError(f"{path} and {MERGES} beside it cannot be read ({error}). Download them again.") from None

    tokenizer.decoder = decoders.ByteLevel()
    add_prefix_space = bool(settings.get("add_prefix_space"))
    if tokenizer_class == "Qwen2Tokenizer":
        tokenizer.normalizer = normalizers.NFC()
        words = pre_tokenizers.Split(tokenizers.Regex(QWEN2_WORDS), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    _add_tokens(tokenizer, path, settings, _DEFAULT_SPECIAL_TOKENS[tokenizer_class])

    def special(role: str, default: str) -> tuple[str, int]:
        token = _text(settings.get(role) or default)
        token_id = tokenizer.token_to_id(token)
        if token_id is None:
            raise UserError(f"{path} lacks {token!r}, which is its {role}. Download the model again.")
        return token, token_id

    if tokenizer_class == "RobertaTokenizer":
        tokenizer.post_processor = processors.RobertaProcessing(
            special("sep_token", "</s>"), special("cls_token", "<s>"), add_prefix_space=add_prefix_space
        )
    elif settings.get("add_bos_token"):
        bos = special("bos_token", "<|endoftext|>")
        tokenizer.post_processor = processors.TemplateProcessing(single=[bos[0], "$A"], special_tokens=[bos])
    return str(tokenizer.to_str()).encode()


def _add_tokens(tokenizer: tokenizers.Tokenizer, path: Path, settings: dict[str, Any], defaults: list[str]) -> None:
    """Add the tokens that the folder's other files list, each with the id that they give it."""
    specials = [*defaults, *(settings.get("additional_special_tokens") or ())]
    specials += [token for role, token in settings.items() if role.endswith("_token") and isinstance(token, str | dict)]
    special_texts = set(map(_text, specials))

    added = {token_id: {"content": text} for text, token_id in _read_beside(path, "added_tokens.json").items()}
    added |= {int(token_id): token for token_id, token in settings.get("added_tokens_decoder", {}).items()}
    for text in special_texts:
        if tokenizer.token_to_id(text) is not None:
            added.setdefault(tokenizer.token_to_id(text), {"content": text})

    for token_id, token in sorted(added.items()):
        flags = {name: token[name] for name in ("single_word", "lstrip", "rstrip", "normalized") if name in token}
        is_special = token.get("special") or token["content"] in special_texts
        tokenizer.add_tokens([tokenizers.AddedToken(token["content"], special=is_special, **flags)])
        if tokenizer.token_to_id(token["content"]) != token_id:
            raise UserError(
                f"{path.parent}: the added token {token['content']!r} has the id {token_id}, which does not follow on "
                f"from {VOCAB_JSON}. Use the model's {TOKENIZER_JSON}."
            )


def _text(token: str | dict[str, Any]) -> str:
    return str(token["content"]) if isinstance(token, dict) else token


def _read_beside(path: Path, name: str) -> dict[str, Any]:
    return read_json_object(path.with_name(name)) if path.with_name(name).is_file() else {}
