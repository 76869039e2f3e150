"""A config.json as our architecture keys."""

from collections.abc import Mapping
from typing import Any

from knover.checkpoint.hugging_face.decoders import DECODERS
from knover.checkpoint.hugging_face.encoders import ENCODERS
from knover.checkpoint.hugging_face.family import Config, Family
from knover.checkpoint.hugging_face.mixtures import MIXTURES
from knover.common.errors import UserError

FAMILIES = DECODERS | MIXTURES | ENCODERS


def translate(content: Mapping[str, Any], source: object) -> tuple[Family, dict[str, Any], list[str]]:
    """The family, our keys, and their keys that mean nothing to us."""
    family = FAMILIES.get(str(content.get("model_type")))
    if family is None:
        raise UserError(
            f"{source}: model_type={content.get('model_type')!r} is not implemented. Choose from {', '.join(FAMILIES)}."
        )
    config = Config(content)
    try:
        keys = family.architecture(config)
    except (TypeError, ValueError) as error:
        raise UserError(f"{source} has a setting of the wrong kind ({error}). Download it again.") from None
    if config.problems:
        raise UserError(*(f"{source}: {problem}. Use another model." for problem in config.problems))
    return family, keys, config.unread()
