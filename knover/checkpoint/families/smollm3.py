"""SmolLM3: Llama in which some layers have no rotary positions."""

from knover.checkpoint.families.family import Json
from knover.checkpoint.families.layer_patterns import layer_types, read_windows, shortest_pattern
from knover.checkpoint.families.llama import Llama
from knover.config.hub_config import HubConfig
from knover.config.model_config import ModelConfig

_PUBLISHED_INTERVAL = 4


class SmolLM3(Llama):
    model_type = "smollm3"
    class_prefix = "SmolLM3"
    defaults = Llama.defaults | {
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "no_rope_layer_interval": _PUBLISHED_INTERVAL,
        "tie_word_embeddings": True,
    }
    gguf_architecture = "smollm3"

    def read_config(self, hub: HubConfig) -> Json:
        hub.ignore("max_window_layers")
        keys = super().read_config(hub)
        # Despite its name, no_rope_layers has a 1 for each layer that does rotate.
        by_interval = _rotary_layers(keys["num_hidden_layers"], hub.require("no_rope_layer_interval"))
        is_rotary = hub.get("no_rope_layers", by_interval)[: keys["num_hidden_layers"]]
        window = hub.get("sliding_window")
        if not hub.get("use_sliding_window"):
            window = None
        return {
            **keys,
            **read_windows(hub, window, [not rotates for rotates in is_rotary]),
            "rope_pattern": shortest_pattern("".join("R" if rotates else "N" for rotates in is_rotary)),
        }

    def write_config(self, config: ModelConfig, hub: Json) -> None:
        super().write_config(config, hub)
        hub["no_rope_layers"] = [int(config.is_rotary(depth)) for depth in range(config.num_hidden_layers)]
        hub["use_sliding_window"] = config.sliding_window > 0
        hub["sliding_window"] = config.sliding_window or None
        hub["layer_types"] = layer_types(config)

    def gguf_differences(self, config: ModelConfig) -> list[str]:
        is_rotary = [config.is_rotary(depth) for depth in range(config.num_hidden_layers)]
        return [] if is_rotary == _rotary_layers(config.num_hidden_layers, _PUBLISHED_INTERVAL) else ["rope_pattern"]


def _rotary_layers(num_layers: int, interval: int) -> list[bool]:
    return [(depth + 1) % interval != 0 for depth in range(num_layers)]


FAMILY = SmolLM3()
