"""A Modelfile for Ollama, whose Go template writes the same prompt as the model's own chat template."""

import re

from knover.checkpoint.gguf.vocabulary import leading_bos
from knover.common.errors import UserError
from knover.data.dialogue import RowError
from knover.data.message import ASSISTANT, SYSTEM, USER, Message
from knover.data.tokenizers.hugging_face import HuggingFaceTokenizer

_TURNS = [Message(USER, "First"), Message(ASSISTANT, "Second"), Message(USER, "Third")]
_MOST_DEFAULT_CONTEXT = 8192  # Ollama reserves memory for all of num_ctx
_QUOTES = '"""'


def modelfile(model_file: str, tokenizer: HuggingFaceTokenizer, system_prompt: str, context_length: int) -> str:
    try:
        template = _go_template(tokenizer, system_prompt)
    except RowError as error:
        raise UserError(f"The Modelfile cannot be written: {error}") from None
    lines = [f"FROM ./{model_file}", f"TEMPLATE {_QUOTES}{template}{_QUOTES}"]
    # A Modelfile has no escapes. A prompt that it cannot quote is left to the template, which has it as its default.
    if system_prompt and _is_quotable(system_prompt):
        lines.append(f"SYSTEM {_QUOTES}{system_prompt}{_QUOTES}")
    for ending in tokenizer.endings:
        stop = tokenizer.tokens[ending[0]] if len(ending) == 1 else "\n" + tokenizer.decode(ending)
        if _is_quotable(stop):
            lines.append(f"PARAMETER stop {_QUOTES}{stop}{_QUOTES}")
    lines.append(f"PARAMETER num_ctx {min(context_length, _MOST_DEFAULT_CONTEXT)}")
    return "\n".join(lines) + "\n"


def _go_template(tokenizer: HuggingFaceTokenizer, system_prompt: str) -> str:
    """Built from what the chat template writes around the turns of a sample conversation."""
    bos = leading_bos(tokenizer)
    text, (first, second, third) = tokenizer.template.render(_TURNS, for_reply=True)
    opening = text[: first.start].removeprefix(bos)
    before_reply = text[first.stop : second.start]
    before_user = text[second.stop : third.start]
    closing = text[third.stop :]

    def system_action(before: str, after: str, without_system: str) -> str:
        default = before + system_prompt + after if system_prompt else without_system
        given = _go_text(before) + "{{ $.System }}" + _go_text(after)
        return "{{ if $.System }}" + given + "{{ else }}" + _go_text(default) + "{{ end }}"

    in_last_turn = ""
    if not tokenizer.template.takes_system:  # the system text then begins the first turn, as it does in training
        start = system_action(opening, "\n\n", opening)
    else:
        text, (system, first, _, third) = tokenizer.template.render([Message(SYSTEM, "System"), *_TURNS], True)
        if system.start < first.start:
            start = system_action(text[: system.start].removeprefix(bos), text[system.stop : first.start], opening)
        else:  # as in Mistral's template
            start = _go_text(opening)
            action = system_action("", text[system.stop : third.start], "")
            in_last_turn = "{{ if eq (len (slice $.Messages $index)) 1 }}" + action + "{{ end }}"
    parts = (
        start,
        "{{ $started := false }}{{ range $index, $message := .Messages }}",
        '{{ if eq .Role "user" }}{{ if $started }}',
        _go_text(before_user),
        "{{ end }}",
        in_last_turn,
        '{{ .Content }}{{ $started = true }}{{ else if eq .Role "assistant" }}',
        _go_text(before_reply),
        "{{ .Content }}{{ $started = true }}{{ end }}{{ end }}",
        _go_text(closing),
    )
    return "".join(parts)


def _go_text(text: str) -> str:
    """An action that prints exactly this text, whatever quotes or braces it has."""
    if not text:
        return ""
    escaped = re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", r"\n")
    escaped = "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in escaped)
    return '{{ "' + escaped + '" }}'


def _is_quotable(text: str) -> bool:
    """Three quote marks could end the value early, and Ollama's parser drops characters that do not print."""
    return _QUOTES not in text and text.replace("\n", "").isprintable()
