"""Axolotl's chat templates, as values of our option chat_template."""

import json

from knover.common.paths import locate
from knover.compat.translation import Translation
from knover.compat.yaml_file import Node

TEMPLATES = {
    "alpaca": "alpaca",
    "chatml": "chatml",
    "gemma": "gemma",
    "gemma3": "gemma",
    "gemma3n": "gemma",
    "llama3": "llama3",
    "mistral_v2v3": "mistral",
    "phi_3": "phi3",
    "phi_35": "phi3",
}
"""Axolotl's names for the formats that we have, and ours."""
_QWEN_TEMPLATES = {"qwen_25": "qwen2", "qwen3": "qwen3"}
"""Axolotl's copies of templates that a family's models bring themselves, and the start of that family's name."""
_FALLBACK = "tokenizer_default_fallback_"


def read_template(file: Translation, prefix: str = "") -> str:
    """The value for chat_template of the keys that start with `prefix`. Empty means the model's own."""
    key, jinja_key = prefix + "chat_template", prefix + "chat_template_jinja"
    name: str = file.get(key, "")
    jinja: str = file.get(jinja_key, "")
    if jinja and name in ("", "jinja"):
        return jinja
    file.skip(jinja_key, "chat_template is not jinja")
    if name in ("", "tokenizer_default"):
        return ""
    if name in TEMPLATES:
        return TEMPLATES[name]
    if name.startswith(_FALLBACK) and name.removeprefix(_FALLBACK) in TEMPLATES:
        return f"own,{TEMPLATES[name.removeprefix(_FALLBACK)]}"
    if name in _QWEN_TEMPLATES and _is_of_family(file, _QWEN_TEMPLATES[name]):
        return "own,chatml_tools"
    if name == "jinja":
        file.problem(key, "jinja needs chat_template_jinja. Add it.")
    else:
        file.problem(
            key,
            f"refused, because there is no copy of the template {name} here. Write tokenizer_default for the model's "
            f"own, choose from {', '.join(TEMPLATES)}, or give the template in chat_template_jinja instead.",
        )
    return ""


def _is_of_family(file: Translation, family: str) -> bool:
    """A model on the hub is not downloaded yet, so only its name can tell."""
    model: str = file.get("base_model", "")
    try:
        config = json.loads((locate(model, file.folders) / "config.json").read_bytes())
        return str(config["model_type"]).startswith(family)
    except (OSError, ValueError, LookupError, TypeError):
        return model.lower().startswith(f"qwen/{family}")


def template_kwargs(node: Node) -> str:
    """As JSON. A template tests `enable_thinking is false`, so a switch must not stay text."""
    if not node.children:
        raise ValueError("expected keys below it, such as enable_thinking: false.")
    values: dict[str, object] = {}
    for name, child in node.children.items():
        if child.text.lower() in ("true", "false"):
            values[name] = child.text.lower() == "true"
        elif child.text.isdecimal():
            values[name] = int(child.text)
        else:
            values[name] = child.text
    return json.dumps(values, ensure_ascii=False)
