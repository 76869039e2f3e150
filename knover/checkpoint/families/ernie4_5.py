"""The dense ERNIE 4.5 models: Llama whose rotary positions pair neighbouring coordinates."""

from knover.checkpoint.families.family import Json
from knover.checkpoint.families.llama import LlamaLike
from knover.config.hub_config import HubConfig
from knover.config.model_config import ModelConfig


class Ernie(LlamaLike):
    model_type = "ernie4_5"
    class_prefix = "Ernie4_5"
    defaults = LlamaLike.defaults | {
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": True,
    }
    had_remote_code = True
    gguf_architecture = "ernie4_5"
    gguf_interleaves_rope = True

    def read_config(self, hub: HubConfig) -> Json:
        biases = dict.fromkeys(("qkv_bias", "attention_output_bias", "mlp_bias"), hub.get("use_bias", False))
        return super().read_config(hub) | biases | {"rope_interleaved": True}

    def write_config(self, config: ModelConfig, hub: Json) -> None:
        super().write_config(config, hub)
        hub["use_bias"] = config.qkv_bias

    def gguf_differences(self, config: ModelConfig) -> list[str]:
        return ["mlp_bias"] if config.mlp_bias else []


FAMILY = Ernie()
