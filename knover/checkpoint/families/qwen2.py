"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values, and an optional window in the last layers."""

from knover.checkpoint.families.family import Json
from knover.checkpoint.families.layer_patterns import layer_types, read_windows
from knover.checkpoint.families.llama import LlamaLike
from knover.config.hub_config import HubConfig
from knover.config.model_config import ModelConfig


class Qwen2(LlamaLike):
    model_type = "qwen2"
    class_prefix = "Qwen2"
    defaults = LlamaLike.defaults | {"sliding_window": 4096, "max_window_layers": 28}
    gguf_architecture = "qwen2"

    def read_config(self, hub: HubConfig) -> Json:
        hub.expect(use_mrope=False)
        keys = super().read_config(hub)
        window = hub.get("sliding_window")
        if not hub.get("use_sliding_window"):
            window = None
        max_window_layers = hub.get("max_window_layers", 0)
        is_sliding = [self.is_sliding(depth, max_window_layers) for depth in range(keys["num_hidden_layers"])]
        return keys | read_windows(hub, window, is_sliding) | {"qkv_bias": True}

    def is_sliding(self, depth: int, max_window_layers: int) -> bool:
        """Whether a layer has the window, in a config without layer_types."""
        return depth >= max_window_layers

    def write_config(self, config: ModelConfig, hub: Json) -> None:
        super().write_config(config, hub)
        hub["use_sliding_window"] = config.sliding_window > 0
        if config.sliding_window:
            hub["sliding_window"] = config.sliding_window
            hub["layer_types"] = layer_types(config)


FAMILY = Qwen2()
