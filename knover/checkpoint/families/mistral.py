"""Mistral: Llama with a sliding window."""

from knover.checkpoint.families.family import Json
from knover.checkpoint.families.layer_patterns import layer_types, read_windows
from knover.checkpoint.families.llama import LlamaLike
from knover.config.hub_config import HubConfig
from knover.config.model_config import ModelConfig


class Mistral(LlamaLike):
    model_type = "mistral"
    class_prefix = "Mistral"
    defaults = LlamaLike.defaults | {"num_key_value_heads": 8, "sliding_window": 4096}
    gguf_architecture = "llama"
    gguf_interleaves_rope = True

    def read_config(self, hub: HubConfig) -> Json:
        keys = super().read_config(hub)
        return keys | read_windows(hub, hub.get("sliding_window"), [True] * keys["num_hidden_layers"])

    def write_config(self, config: ModelConfig, hub: Json) -> None:
        super().write_config(config, hub)
        hub["sliding_window"] = config.sliding_window or None
        if config.window_pattern != "S":  # transformers then loads it as Ministral
            hub["layer_types"] = layer_types(config)


FAMILY = Mistral()
