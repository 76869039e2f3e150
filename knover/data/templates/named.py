"""The usual chat formats, for a model that has no template or is to be taught another."""

from typing import NamedTuple


class NamedTemplate(NamedTuple):
    source: str
    markers: tuple[str, ...] = ()
    """Tokens that the model's vocabulary must have."""


def _turn_by_turn(
    system: str | None, user: str, assistant: str, prompt: str, start: str = "", trims: bool = False
) -> str:
    """A template from a Jinja expression for each role, in which `text` is the message."""
    if system is None:
        system = "raise_exception('This format has no system turn')"
    return (
        start
        + "{% for message in messages %}"
        + ("{% set text = message.content | trim %}" if trims else "{% set text = message.content %}")
        + ("{% if message.role == 'system' %}{{ " + system + " }}")
        + ("{% elif message.role == 'user' %}{{ " + user + " }}")
        + ("{% else %}{{ " + assistant + " }}{% endif %}")
        + "{% endfor %}"
        + ("{% if add_generation_prompt %}{{ " + prompt + " }}{% endif %}")
    )


# For a model without a template. Checkpoints hold this very text, and are recognised by it.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{{ message.content + '\\n\\n' }}"
    "{% elif message.role == 'user' %}{{ 'User: ' + message.content + '\\n' }}"
    "{% else %}{{ 'Assistant: ' + message.content + eos_token + '\\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}"
)
PLAIN_NEXT_TURN = "\nUser:"

_BOS = "{{ bos_token }}"
_CHATML_MARKERS = ("<|im_start|>", "<|im_end|>")
_CHATML_TURN = r"'<|im_start|>' + message.role + '\n' + text + '<|im_end|>\n'"
_LLAMA3_TURN = r"'<|start_header_id|>' + message.role + '<|end_header_id|>\n\n' + text + '<|eot_id|>'"
_PHI3_TURN = r"'<|' + message.role + '|>\n' + text + '<|end|>\n'"
_ZEPHYR_TURN = r"'<|' + message.role + '|>\n' + text + eos_token + '\n'"

# ChatML, with the tags for tools and thoughts that Hermes and Qwen use.
_CHATML_TOOLS = r"""
{%- if tools %}
    {{- '<|im_start|>system\nYou can call these tools:\n<tools>\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
    {{- '</tools><|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
    {%- if message.role == 'tool' %}
        {{- '<tool_response>\n' + message.content + '\n</tool_response>' }}
    {%- else %}
        {{- message.content or '' }}
    {%- endif %}
    {%- for call in message.tool_calls or [] %}
        {%- if message.content or not loop.first %}{{ '\n' }}{% endif %}
        {{- '<tool_call>\n' }}
        {{- {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
        {{- '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()

NAMED_TEMPLATES = {
    "alpaca": NamedTemplate(
        _turn_by_turn(
            system=r"text + '\n\n'",
            user=r"'### Instruction:\n' + text + '\n\n'",
            assistant=r"'### Response:\n' + text + eos_token + '\n\n'",
            prompt=r"'### Response:\n'",
        )
    ),
    "chatml": NamedTemplate(
        _turn_by_turn(_CHATML_TURN, _CHATML_TURN, _CHATML_TURN, prompt=r"'<|im_start|>assistant\n'"), _CHATML_MARKERS
    ),
    "chatml_tools": NamedTemplate(_CHATML_TOOLS, _CHATML_MARKERS),
    "gemma": NamedTemplate(
        _turn_by_turn(
            system=None,
            user=r"'<start_of_turn>user\n' + text + '<end_of_turn>\n'",
            assistant=r"'<start_of_turn>model\n' + text + '<end_of_turn>\n'",
            prompt=r"'<start_of_turn>model\n'",
            start=_BOS,
            trims=True,
        ),
        ("<start_of_turn>", "<end_of_turn>"),
    ),
    "llama3": NamedTemplate(
        _turn_by_turn(
            _LLAMA3_TURN,
            _LLAMA3_TURN,
            _LLAMA3_TURN,
            prompt=r"'<|start_header_id|>assistant<|end_header_id|>\n\n'",
            start=_BOS,
            trims=True,
        ),
        ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    ),
    "mistral": NamedTemplate(
        _turn_by_turn(
            system=None,
            user="'[INST] ' + text + '[/INST]'",
            assistant="' ' + text + eos_token",
            prompt="''",
            start=_BOS,
        )
    ),
    "phi3": NamedTemplate(
        _turn_by_turn(_PHI3_TURN, _PHI3_TURN, _PHI3_TURN, prompt=r"'<|assistant|>\n'"),
        ("<|system|>", "<|user|>", "<|assistant|>", "<|end|>"),
    ),
    "plain": NamedTemplate(PLAIN_TEMPLATE),
    "zephyr": NamedTemplate(_turn_by_turn(_ZEPHYR_TURN, _ZEPHYR_TURN, _ZEPHYR_TURN, prompt=r"'<|assistant|>\n'")),
}
