"""Tokens that a training job adds to a pretrained model's tokenizer."""

import json
from typing import Any

import tokenizers

from knover.common.errors import UserError
from knover.config.data_options import TokenizerOptions

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")


def named_tokens(options: TokenizerOptions) -> dict[str, str]:
    """The roles that the options give a token, under the keys of tokenizer_config.json."""
    return {role: getattr(options, role) for role in _ROLES if getattr(options, role)}


def end_of_turn_tokens(options: TokenizerOptions) -> list[str]:
    return _parse_list("eot_tokens", options.eot_tokens)


def add_tokens(tokenizer: Any, options: TokenizerOptions) -> int | None:
    """Add the tokens that a `tokenizers.Tokenizer` lacks. Return the first new id, or None if it had them all."""
    vocabulary = tokenizer.get_vocab()
    special = [*named_tokens(options).values(), *end_of_turn_tokens(options)]
    wanted = dict.fromkeys([*special, *_parse_list("added_tokens", options.added_tokens)])  # in Axolotl's order
    new = [token for token in wanted if token not in vocabulary]
    if not new:
        return None
    tokenizer.add_tokens([tokenizers.AddedToken(token, special=token in special, normalized=False) for token in new])
    return int(tokenizer.token_to_id(new[0]))


def _parse_list(option: str, value: str) -> list[str]:
    """A JSON list, one token on each line, or tokens separated by spaces. Commas may be part of a token."""
    if value.lstrip().startswith(('["', "['", "[]")):
        try:
            tokens = json.loads(value)
        except ValueError:
            tokens = None
        if not isinstance(tokens, list) or not all(isinstance(token, str) and token for token in tokens):
            raise UserError(f'{option} is not a JSON list of tokens. Write ["<a>", "<b>"], or <a> <b>.')
        return tokens
    if "\n" in value:
        return [line for line in value.splitlines() if line]
    return value.split()
