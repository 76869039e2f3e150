"""From the options chat_template, chat_template_kwargs and template_date to a template's text and its date."""

import json
import os
import re
from collections.abc import Container
from datetime import date
from pathlib import Path

from knover.common.errors import UserError, did_you_mean, excerpt
from knover.common.reading import TextFile
from knover.data.templates.named import NAMED_TEMPLATES, PLAIN_TEMPLATE

OWN = "own"
_SETTING = "{{%- set {name} = {value!r} %}}{{# chat_template_kwargs #}}\n"


def read_template(path: Path) -> str:
    return "\n".join(line for _, line in TextFile(path))


def choose_template(option: str, own: str, vocabulary: Container[str], adds_bos: bool) -> str:
    """`own` is the model's template, or "". `adds_bos` says that its tokenizer starts every text with BOS."""
    if "{{" in option or "{%" in option:
        return option
    if os.path.isfile(os.path.expanduser(option)):
        return read_template(Path(option).expanduser())
    name = option.strip().lower()
    if name.partition(",")[0] in ("", OWN):
        if own:
            return own
        name = name.partition(",")[2].strip() or "plain"
    if name not in NAMED_TEMPLATES:
        raise UserError(
            f"chat_template: {excerpt(option, 200)} is not a file, nor one of {', '.join(NAMED_TEMPLATES)}."
            + did_you_mean(name, NAMED_TEMPLATES)
        )
    source, markers = NAMED_TEMPLATES[name]
    if missing := [marker for marker in markers if marker not in vocabulary]:
        raise UserError(
            f"chat_template: {name} needs tokens that this model lacks. "
            f"Train with added_tokens='{' '.join(missing)}', or choose another template."
        )
    if adds_bos and "bos_token" not in source:
        return "{{ bos_token }}" + source
    return source


def is_plain(source: str) -> bool:
    return source.endswith(PLAIN_TEMPLATE)


def with_settings(source: str, option: str) -> str:
    """Write the variables of chat_template_kwargs into the template, so that checkpoints and exports keep them."""
    if not option:
        return source
    try:
        settings = json.loads(option)
    except (ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict) or not all(map(str.isidentifier, settings)):
        raise UserError(
            f'chat_template_kwargs: expected JSON such as {{"enable_thinking": false}}, found {excerpt(option)}.'
        )
    for name, value in settings.items():
        source = without_setting(source, name)
        if not re.search(rf"\b{name}\b", source):
            raise UserError(f"chat_template_kwargs: the chat template does not use {name}. Leave it out.")
        source = _SETTING.format(name=name, value=value) + source
    return source


def without_setting(source: str, name: str) -> str:
    return re.sub(rf"\{{%- set {name} = .* %\}}\{{# chat_template_kwargs #\}}\n", "", source)


def choose_date(option: str) -> date:
    try:
        return date.fromisoformat(option.strip()) if option else date.today()
    except ValueError:
        raise UserError(f"template_date: expected a date such as 2025-01-31, found {excerpt(option)}.") from None
