"""A tokenizer.json as one of llama.cpp's two kinds of BPE tokenizer."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import gguf

from knover.common.errors import UserError
from knover.data.message import USER, Message
from knover.data.tokenizers.hugging_face import HuggingFaceTokenizer
from knover.data.tokenizers.tokenizer_json import QWEN2_WORDS

_WORD_START = "\u2581"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _cased_words(suffix: str, digits: str) -> str:
    words = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{suffix}|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{suffix}"
    return words + "|" + digits + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


# A GGUF file cannot hold the rules that split text into words. It names one of the sets that llama.cpp has.
_PRE_TOKENIZERS = {
    ("gpt2 words",): "gpt-2",
    ("single digits", "gpt2 words"): "smollm",
    (QWEN2_WORDS,): "qwen2",
    (QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),): "llama-bpe",
    (_cased_words("", r"\p{N}"),): "tekken",
    (_cased_words("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"),): "gpt-4o",
}


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: HuggingFaceTokenizer, vocab_size: int) -> None:
    definition = json.loads(tokenizer.files["vocab_path"].content)
    model = definition["model"]
    if "merges" not in model:
        raise _not_in_llama_cpp(f"is a {model.get('type')} tokenizer, not BPE")
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    steps = [*_steps(definition.get("normalizer")), *_steps(definition.get("pre_tokenizer"))]
    tokens = [tokenizer.tokens.get(token_id, f"[PAD{token_id}]") for token_id in range(vocab_size)]

    if model.get("byte_fallback") and not any(step["type"] == "ByteLevel" for step in steps):
        writer.add_tokenizer_model("llama")  # SentencePiece's BPE, which merges the pair with the highest score
        ranks: dict[str, int] = {}
        for rank, pair in enumerate(merges):
            ranks.setdefault("".join(pair), rank)
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(_adds_space_prefix(steps))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer_name(steps))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(tokens)
    writer.add_token_types(_token_types(tokenizer, definition, vocab_size))

    bos_id = tokenizer.special_token_id("bos_token")
    writer.add_bos_token_id(tokenizer.eos_id if bos_id is None else bos_id)
    writer.add_add_bos_token(bool(leading_bos(tokenizer)))
    # llama.cpp stops at any of these three.
    add_stop_ids = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token_id in zip(add_stop_ids, tokenizer.stop_ids, strict=False):
        add(token_id)
    if tokenizer.unk_id in tokenizer.tokens:
        writer.add_unk_token_id(tokenizer.unk_id)
    writer.add_chat_template(tokenizer.template.source)


def leading_bos(tokenizer: HuggingFaceTokenizer) -> str:
    """The BOS token, if the chat template begins with it. llama.cpp and Ollama then add it by themselves."""
    bos_id = tokenizer.special_token_id("bos_token")
    prompt = tokenizer.encode_chat([Message(USER, "Hi")], for_reply=True)
    # In ChatML the BOS token may be the one that opens every turn, and then belongs to the template.
    if bos_id is not None and prompt.ids[0] == bos_id and prompt.ids.count(bos_id) == 1:
        return tokenizer.tokens[bos_id]
    return ""


def _token_types(tokenizer: HuggingFaceTokenizer, definition: Mapping[str, Any], vocab_size: int) -> list[int]:
    added = {token["id"] for token in definition.get("added_tokens") or ()}
    types = []
    for token_id in range(vocab_size):
        token = tokenizer.tokens.get(token_id)
        if token is None:
            types.append(gguf.TokenType.UNUSED)
        elif token in tokenizer.control_tokens:
            types.append(gguf.TokenType.CONTROL)
        elif definition["model"].get("byte_fallback") and _BYTE_TOKEN.fullmatch(token):
            types.append(gguf.TokenType.BYTE)
        elif token_id in added and _WORD_START not in token:  # llama.cpp matches these in the text as it is
            types.append(gguf.TokenType.USER_DEFINED)
        else:
            types.append(gguf.TokenType.NORMAL)
    return types


def _steps(component: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    """The steps of a normalizer or a pre-tokenizer, which may be a sequence of them."""
    if component and component["type"] == "Sequence":
        for step in component.get("normalizers") or component.get("pretokenizers") or ():
            yield from _steps(step)
    elif component:
        yield component


def _pre_tokenizer_name(steps: list[Mapping[str, Any]]) -> str:
    rules = []
    for step in steps:
        if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
            if step.get("use_regex", True):
                rules.append("gpt2 words")
        elif step["type"] == "Digits" and step.get("individual_digits"):
            rules.append("single digits")
        elif step["type"] == "Split":
            rules.append(step["pattern"].get("Regex"))
        elif step["type"] != "NFC":  # which changes only unusual spellings of accents
            rules.append(step["type"])
    if tuple(rules) not in _PRE_TOKENIZERS:
        raise _not_in_llama_cpp(
            "splits text by rules that are not GPT-2's, SmolLM's, Qwen's, Llama 3's, Tekken's or GPT-4o's"
        )
    return _PRE_TOKENIZERS[tuple(rules)]


def _adds_space_prefix(steps: list[Mapping[str, Any]]) -> bool:
    adds_prefix = False
    for step in steps:
        if step["type"] == "Prepend":
            adds_prefix = True
        elif step["type"] == "Metaspace":
            adds_prefix = step.get("prepend_scheme", "always") != "never" and step.get("add_prefix_space", True)
        elif step["type"] not in ("Replace", "Split") or step["pattern"] != {"String": " "}:
            raise _not_in_llama_cpp(f"has a {step['type']} step that SentencePiece does not")
    return bool(adds_prefix)


def _not_in_llama_cpp(reason: str) -> UserError:
    return UserError(
        f"The model's tokenizer {reason}, so export_gguf cannot describe it to llama.cpp. "
        "Use export_hf, and then llama.cpp's convert_hf_to_gguf.py."
    )
