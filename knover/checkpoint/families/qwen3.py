"""Qwen3: Qwen2 with normalised queries and keys in place of their biases."""

from knover.checkpoint.families.family import Json
from knover.checkpoint.families.llama import read_attention_bias
from knover.checkpoint.families.qwen2 import Qwen2
from knover.config.hub_config import HubConfig
from knover.config.model_config import ModelConfig


class Qwen3(Qwen2):
    model_type = "qwen3"
    class_prefix = "Qwen3"
    defaults = Qwen2.defaults | {"head_dim": 128}
    gguf_architecture = "qwen3"

    def read_config(self, hub: HubConfig) -> Json:
        return super().read_config(hub) | read_attention_bias(hub) | {"qk_norm": True}

    def write_config(self, config: ModelConfig, hub: Json) -> None:
        super().write_config(config, hub)
        hub["attention_bias"] = config.qkv_bias


FAMILY = Qwen3()
