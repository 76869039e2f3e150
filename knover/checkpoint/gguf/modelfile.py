"""A Modelfile for Ollama, whose Go template writes the same prompt as the model's own chat template."""

import re

from knover.checkpoint.gguf.vocabulary import leading_bos
from knover.common.errors import UserError
from knover.data.chat_template import Rendered
from knover.data.dialogue import RowError
from knover.data.message import ASSISTANT, SYSTEM, USER, Message
from knover.data.tokenizers.hugging_face import HuggingFaceTokenizer

_TURNS = [Message(USER, "First"), Message(ASSISTANT, "Second"), Message(USER, "Third")]
_QUOTES = '"""'


def modelfile(model_file: str, tokenizer: HuggingFaceTokenizer, system_prompt: str, num_ctx: int) -> str:
    try:
        template, is_verbatim = _go_template(tokenizer, system_prompt)
    except RowError as error:
        raise UserError(f"The Modelfile cannot be written: {error}") from None
    lines = [f"FROM ./{model_file}", f"TEMPLATE {_QUOTES}{template}{_QUOTES}"]
    # The template has the system prompt as its default, so the prompt is not lost where SYSTEM cannot hold it.
    if system_prompt and is_verbatim and _is_quotable(system_prompt):
        lines.append(f"SYSTEM {_QUOTES}{system_prompt}{_QUOTES}")
    for ending in tokenizer.endings:
        stop = tokenizer.tokens[ending[0]] if len(ending) == 1 else "\n" + tokenizer.decode(ending)
        if _is_quotable(stop):
            lines.append(f"PARAMETER stop {_QUOTES}{stop}{_QUOTES}")
    lines.append(f"PARAMETER num_ctx {num_ctx}")
    return "\n".join(lines) + "\n"


def _go_template(tokenizer: HuggingFaceTokenizer, system_prompt: str) -> tuple[str, bool]:
    """A template built from what the chat template writes around the turns of a sample conversation.

    Also returns whether the chat template writes the system prompt as it is. SmolLM3's reads `/no_think` out of it.
    """
    bos = leading_bos(tokenizer)

    def render(system: str) -> Rendered:
        return tokenizer.template.render([Message(SYSTEM, system), *_TURNS] if system else _TURNS, for_reply=True)

    text, (first, second, third) = render("")
    opening = text[: first.start].removeprefix(bos)
    before_system, after_system, is_in_last_turn = opening, "\n\n", False  # where it has no system role, as in training
    if tokenizer.template.takes_system:
        sample, (system, sample_first, _, sample_third) = render("System")
        is_in_last_turn = system.start > sample_first.start  # as in Mistral's template
        before_system = "" if is_in_last_turn else sample[: system.start].removeprefix(bos)
        after_system = sample[system.stop : (sample_third if is_in_last_turn else sample_first).start]

    verbatim = before_system + system_prompt + after_system
    if system_prompt and tokenizer.template.takes_system and not is_in_last_turn:
        text, (_, first, second, third) = render(system_prompt)
        default = text[: first.start].removeprefix(bos)
    elif system_prompt:
        default = verbatim
    else:
        default = "" if is_in_last_turn else opening
    given = _go_text(before_system) + "{{ $.System }}" + _go_text(after_system)
    system_action = "{{ if $.System }}" + given + "{{ else }}" + _go_text(default) + "{{ end }}"

    start, in_last_turn = system_action, ""
    if is_in_last_turn:
        start = _go_text(opening)
        in_last_turn = "{{ if eq (len (slice $.Messages $index)) 1 }}" + system_action + "{{ end }}"
    parts = (
        start,
        "{{ $started := false }}{{ range $index, $message := .Messages }}",
        '{{ if eq .Role "user" }}{{ if $started }}',
        _go_text(text[second.stop : third.start]),
        "{{ end }}",
        in_last_turn,
        '{{ .Content }}{{ $started = true }}{{ else if eq .Role "assistant" }}',
        _go_text(text[first.stop : second.start]),
        "{{ .Content }}{{ $started = true }}{{ end }}{{ end }}",
        _go_text(text[third.stop :]),
    )
    return "".join(parts), default == verbatim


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
