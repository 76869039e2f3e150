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
    own_system = [Message(SYSTEM, system_prompt)] if system_prompt else []
    text, spans = tokenizer.template.render([*own_system, *_TURNS], for_reply=True)
    first, second, third = spans[-3:]
    bos = leading_bos(tokenizer)
    opening = _go_text(text[: first.start].removeprefix(bos))
    before_reply = _go_text(text[first.stop : second.start])
    before_user = _go_text(text[second.stop : third.start])
    closing = _go_text(text[third.stop :])

    try:
        text, spans = tokenizer.template.render([Message(SYSTEM, "System"), *_TURNS], for_reply=True)
        system, first = spans[:2]
        if system.stop <= first.start:
            before_system, after_system = text[: system.start].removeprefix(bos), text[system.stop : first.start]
            with_system = _go_text(before_system) + "{{ .System }}" + _go_text(after_system)
            opening = "{{ if .System }}" + with_system + "{{ else }}" + opening + "{{ end }}"
        elif system_prompt:  # the template moves it into the last turn, so it is in before_user
            raise RowError("the chat template does not put the system prompt first. Set system_prompt to nothing.")
    except RowError:
        if system_prompt:
            raise
    return (
        opening
        + "{{ $started := false }}{{ range .Messages }}"
        + ('{{ if eq .Role "user" }}{{ if $started }}' + before_user + "{{ end }}{{ .Content }}{{ $started = true }}")
        + ('{{ else if eq .Role "assistant" }}' + before_reply + "{{ .Content }}{{ $started = true }}")
        + "{{ end }}{{ end }}"
        + closing
    )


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
