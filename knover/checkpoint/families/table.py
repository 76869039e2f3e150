"""Every family. A new one is a module beside this file with a `FAMILY`, and a line here."""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from knover.checkpoint.families.family import Family, Json
from knover.common.errors import Findings, UserError
from knover.config.hub_config import HubConfig
from knover.config.model_config import ModelConfig, parse_architecture

FAMILIES: dict[str, Family] = {}
for _module in (
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_moe",
    "gemma2",
    "gemma3_text",
    "phi3",
    "smollm3",
    "ernie4_5",
    "deepseek_v3",
    "gpt2",
    "bert",
    "roberta",
    "xlm_roberta",
    "distilbert",
):
    _family = importlib.import_module(f"knover.checkpoint.families.{_module}").FAMILY
    FAMILIES[_family.model_type] = _family


class Translation(NamedTuple):
    family: Family
    keys: Json
    """The keys of our ModelConfig."""
    unread_keys: list[str]
    """The keys of the hub's config that the family does not have."""

    def model_config(self, source: object) -> ModelConfig:
        findings = Findings()
        config, options = parse_architecture(self.keys, str(source), findings)
        findings.raise_problems()
        assert config
        return dataclasses.replace(config, **options)


def translate(content: Mapping[str, Any], source: object) -> Translation:
    """Read a hub model's config.json. `source` names it in errors."""
    family = FAMILIES.get(str(content.get("model_type")))
    if family is None:
        raise UserError(
            f"{source}: model_type={content.get('model_type')!r} is not implemented. Choose from {', '.join(FAMILIES)}."
        )
    hub = HubConfig(content, family.defaults)
    hub.expect(quantization_config=None)
    try:
        keys = family.read_config(hub)
    except KeyError as error:
        raise UserError(f"{source}: {error.args[0]} is missing. Download it again.") from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"{source} has a setting of the wrong kind ({error}). Download it again.") from None
    if hub.problems:
        raise UserError(*(f"{source}: {problem}. Use another model." for problem in hub.problems))
    return Translation(family, keys | {"hub_family": family.model_type}, hub.unread_keys())
