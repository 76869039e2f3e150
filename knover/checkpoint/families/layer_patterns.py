"""Settings that differ between layers. The hub lists every layer, and we keep a pattern of letters that repeats."""

from collections.abc import Sequence

from knover.checkpoint.families.family import Json
from knover.config.hub_config import HubConfig
from knover.config.model_config import ModelConfig

SLIDING, FULL = "sliding_attention", "full_attention"
_LETTERS = {SLIDING: "S", FULL: "F"}


def shortest_pattern(letters: str) -> str:
    """The shortest beginning of `letters` that gives all of them when it is repeated."""
    for length in range(1, len(letters)):
        if letters[length:] == letters[:-length]:
            return letters[:length]
    return letters


def read_windows(hub: HubConfig, window: int | None, is_sliding_by_default: Sequence[bool]) -> Json:
    """Our keys for a window that some layers have. layer_types says which, or else the family's own rule does."""
    layer_types = hub.get("layer_types") or [SLIDING if is_sliding else FULL for is_sliding in is_sliding_by_default]
    if set(layer_types) - set(_LETTERS) or (SLIDING in layer_types and not window and hub.get("layer_types")):
        hub.refuse("layer_types", sorted(set(layer_types)))
        return {}
    if not window or SLIDING not in layer_types:
        return {}
    letters = "".join(_LETTERS[layer_type] for layer_type in layer_types)
    return {"sliding_window": window, "window_pattern": shortest_pattern(letters)}


def layer_types(config: ModelConfig) -> list[str]:
    return [SLIDING if config.window(depth) else FULL for depth in range(config.num_hidden_layers)]


def has_windows_as_in(config: ModelConfig, pattern: str) -> bool:
    """Whether exactly the layers that a repeated pattern marks with S have a sliding window."""
    return all(
        _LETTERS[layer_type] == pattern[depth % len(pattern)] for depth, layer_type in enumerate(layer_types(config))
    )
