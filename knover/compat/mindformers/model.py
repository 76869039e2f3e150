"""The rules that turn MindSpore Transformers' model keys into an architecture and decoding options."""

import math
import re

from knover.compat.key_rules import one_of
from knover.compat.mindformers.attention import translate_attention
from knover.compat.mindformers.model_keys import FAMILIES, GENERATING, MODEL
from knover.compat.translation import Translation
from knover.config.model_config import CAUSAL_DECODER

_FAMILY_KEYS = ("model.arch.type", *(MODEL + name for name in ("type", "model_type", "architectures")))
_DECODER = {
    **CAUSAL_DECODER,
    "initializer_range": 0.02,
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
}
_LLAMA = {
    "norm_type": "rms_norm",
    "position_type": "rotary",
    "gated_mlp": True,
    "hidden_act": "silu",
    "hidden_dropout_prob": 0,
    "attention_probs_dropout_prob": 0,
    **dict.fromkeys(("qkv_bias", "attention_output_bias", "mlp_bias"), False),
}
_DEEPSEEK_V3 = {
    "multi_latent_attention": True,
    "rope_interleaved": True,
    "router_activation": "sigmoid",
    "expert_bias": True,
}
_MCORE = {"vocab_size": 128000, "position_type": "rotary", "router_pre_softmax": False}


def translate_model(file: Translation, has_weights: bool) -> None:
    if MODEL + "seq_length" in file.nodes:
        file.set_length(MODEL + "seq_length")
    if name := file.first(MODEL + "add_qkv_bias", MODEL + "qkv_has_bias"):
        file.set_config_key("qkv_bias", file.get(name, False) or file.get(MODEL + "add_bias_linear", False), name)
    if (name := MODEL + "moe_router_load_balancing_type") in file.nodes:
        with file.reading(name):
            if one_of({"aux_loss": "", "none": "none"})(file.nodes[name]):
                file.set_config_key("expert_aux_loss_coef", 0, name)
    if (name := MODEL + "compute_dtype") in file.nodes:
        with file.reading(name):
            dtype = one_of({word: word for word in ("bfloat16", "float16", "float32")})(file.nodes[name])
            if dtype == "bfloat16":
                file.set("bf16", "auto", name)
            else:
                file.set("use_amp", dtype == "float16", name)
    if name := file.first(MODEL + "params_dtype", MODEL + "param_init_type"):
        file.set("weight_dtype", file.get(name, ""), name, is_implied=True)
    if (name := MODEL + "pet_config.pet_type") in file.nodes:
        if file.get(name, "").lower() != "lora":
            file.problem(name, "refused, because only LoRA is implemented. Set it to lora.")
        elif MODEL + "pet_config.lora_rank" not in file.nodes:
            file.problem(name, "lora needs lora_rank. Add it.")
    if has_weights:
        for name in (*_FAMILY_KEYS, MODEL + "multiple_of", MODEL + "ffn_dim_multiplier"):
            file.skip(name, "the weights bring their architecture")
    else:
        _new_model(file)
    translate_attention(file)
    experts = file.config_value("num_experts") or str(file.architecture_defaults.get("num_experts", ""))
    if experts == "0" or not (has_weights or experts):
        file.drop_config_keys(lambda key: bool(re.search("expert|router|dense", key)), "the model has no experts")
    _generation(file)


def _family(names: list[str]) -> str | None:
    """The family in lower-case names such as llama, llamaconfig or llamaforcausallm."""
    for family in FAMILIES:
        if any(re.match(rf"\W*{family.replace('_', '_?')}(for|lm|config|$)", name) for name in names):
            return family
    return None


def _new_model(file: Translation) -> None:
    named = {name: str(file.nodes[name].plain()).lower() for name in _FAMILY_KEYS if name in file.nodes}
    family = _family(list(named.values()))
    if named and not family:
        file.problem(next(iter(named)), f"refused, because only these families are implemented: {', '.join(FAMILIES)}.")
    is_legacy = "model.arch.type" in file.nodes or MODEL + "type" in file.nodes
    defaults = _DECODER | {"max_position_embeddings": file.get(MODEL + "seq_length", 4096)}
    if not is_legacy:
        defaults |= _MCORE | {"max_position_embeddings": max(4096, file.get(MODEL + "seq_length", 0))}
    if family == "mixtral" and not file.config_value("num_experts"):
        defaults |= {"num_experts": 8}
    if family == "gpt2":
        defaults |= {"hidden_act": "gelu_new", "position_type": "learned"}
    elif family:
        defaults |= _LLAMA | {"qkv_bias": family == "qwen2", "qk_norm": family in ("qwen3", "deepseek_v3")}
    if family == "deepseek_v3":
        defaults |= _DEEPSEEK_V3
    if is_legacy and family != "gpt2":
        multiple = max(file.get(MODEL + "multiple_of", 256), 1)
        width = int(8 * file.get(MODEL + "hidden_size", 0) * file.get(MODEL + "ffn_dim_multiplier", 1.0) / 3)
        defaults |= {"inner_hidden_size": math.ceil(width / multiple) * multiple, "weight_sharing": False}
    if file.get("moe_config.expert_num", 0) > 1:
        defaults |= {"num_dense_layers": 1}
    file.architecture_defaults = defaults
    file.default(model="UnifiedTransformer")


def _generation(file: Translation) -> None:
    def given(name: str) -> str:
        return file.first(GENERATING + name, MODEL + name) or MODEL + name

    top_k, top_p = given("top_k"), given("top_p")
    limits_k, limits_p = file.get(top_k, 0) > 0, file.get(top_p, 1.0) < 1
    if not file.get(given("do_sample"), top_k in file.nodes or top_p in file.nodes):
        file.default(topk=1)
        for name in (top_k, top_p):
            file.skip(name, "do_sample is false")
    elif limits_k:
        file.set("decoding_strategy", "topk_topp_sampling" if limits_p else "topk_sampling", top_k)
        file.copy("topk", top_k)
        if limits_p:
            file.copy("topp", top_p)
    else:
        file.copy("topp", top_p)
        file.default(decoding_strategy="topp_sampling", topp=1.0)
    if most := file.first(*(map(given, ("max_new_tokens", "max_decode_length", "max_length")))):
        file.copy("max_dec_len", most)
        if not most.endswith("tokens"):
            file.copy("max_total_len", most)
    if least := file.first(given("min_new_tokens"), given("min_length")):
        file.copy("min_dec_len" if least.endswith("tokens") else "min_total_len", least)
    if file.get(name := given("return_dict_in_generate"), False):
        file.set("output_name", "response,score", name)
