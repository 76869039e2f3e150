"""The model's config: the keys of an architecture JSON."""

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from knover.common.errors import Findings, did_you_mean
from knover.config.options import SPECS
from knover.config.schema import option, required_key, specs_of

ACTIVATIONS = ("gelu", "gelu_new", "relu", "tanh", "sigmoid", "swish", "silu", "elu", "leaky_relu")
# What GPT-2, Llama and their kin have in common.
CAUSAL_DECODER = {
    "type_vocab_size": 0,
    "pre_encoder_cmd": "d",
    "preprocess_cmd": "n",
    "postprocess_cmd": "da",
    "head_transform": False,
    "cls_bias": False,
    "context_attention": "causal",
}

# Keys that are options too. The JSON outranks the option, and a checkpoint records them as options.
OPTIONS_IN_JSON = ("weight_sharing", "use_role", "context_attention")
DROPOUT_KEYS = ("hidden_dropout_prob", "attention_probs_dropout_prob", "embedding_dropout_prob")
# These matter only to training, or to a part that a new stage may add.
_FREE_TO_CHANGE = {
    *OPTIONS_IN_JSON,
    *DROPOUT_KEYS,
    *("initializer_range", "latent_type_size", "role_type_size", "hub_family"),
    *("expert_capacity_factor", "expert_drop_policy", "expert_aux_loss_coef", "expert_bias_update_rate"),
}


@dataclass(frozen=True)
class ModelConfig:
    hidden_size: int = required_key("Width of the layers.", at_least=1)
    num_hidden_layers: int = required_key("Number of layers.", at_least=1)
    num_attention_heads: int = required_key("Heads in each layer.", at_least=1)
    vocab_size: int = required_key("Rows of the token table; at least the tokenizer's size.", at_least=1)
    max_position_embeddings: int = required_key("Rows of the position table, or the most rotary positions.", at_least=1)
    type_vocab_size: int = required_key("Rows of the type table: 2, or 3 with knowledge. 0: none.", at_least=0)
    hidden_act: str = required_key("The activation. gelu is the erf form, gelu_new the tanh form.", choices=ACTIVATIONS)
    hidden_dropout_prob: float = required_key("Dropout for d in the commands below.", at_least=0, below=1)
    attention_probs_dropout_prob: float = required_key("Dropout on attention weights.", at_least=0, below=1)
    initializer_range: float = required_key("Deviation of new weights, truncated at twice this.", above=0)
    latent_type_size: int = option(0, "Plato's number of latent values.", at_least=0)
    role_type_size: int = option(0, "Rows of the role table, for use_role.", at_least=0)
    inner_hidden_size: int = option(0, "Width of the feed-forward block. 0: 4 x hidden_size.", at_least=0)
    emb_size: int = option(0, "Width of the embeddings. 0: hidden_size.", at_least=0)
    key_size: int = option(0, "Width of a head's keys. 0: hidden_size / heads.", at_least=0)
    value_size: int = option(0, "Width of a head's values. 0: hidden_size / heads.", at_least=0)
    pre_encoder_cmd: str = option("nd", "Steps before the first layer: n norm, d dropout, a add the residual.")
    preprocess_cmd: str = option("", "Steps before each sublayer, and once after the last layer.")
    postprocess_cmd: str = option("dan", "Steps after each sublayer.")
    post_cls_cmd: str = option("n", "Steps before the output layer.")
    epsilon: float = option(1e-5, "Of the layer norms, except the output layer's.", above=0, at_most=0.001)
    cls_bias: bool = option(True, "The output layer has a bias.")
    n_layer_per_block: int = option(1, "This many consecutive layers share their weights.", at_least=1)
    emb_mapping_in: bool = option(False, "Map the embeddings linearly even where emb_size is hidden_size.")
    norm_type: str = option("layer_norm", "What n does.", choices=("layer_norm", "rms_norm"))
    position_type: str = option("learned", "A table, or rotated queries and keys.", choices=("learned", "rotary"))
    rope_theta: float = option(10000.0, "Base of the rotary frequencies.", above=0)
    rope_factor: float = option(1.0, "Scaling divides the low frequencies by this. 1: off.", at_least=1)
    rope_low_freq_factor: float = option(
        1.0, "llama3: a frequency with fewer turns in the original context is low.", above=0
    )
    rope_high_freq_factor: float = option(4.0, "llama3: one with more turns is left as it is.", above=0)
    rope_original_positions: int = option(8192, "The context's length before scaling extended it.", at_least=1)
    num_key_value_heads: int = option(
        0, "Groups of heads that share keys and values. 0: one for each head.", at_least=0
    )
    gated_mlp: bool = option(False, "The feed-forward block multiplies an activated gate by a second projection.")
    qkv_bias: bool = option(True, "Queries, keys and values have biases.")
    attention_output_bias: bool = option(True, "Attention's output has a bias.")
    mlp_bias: bool = option(True, "The feed-forward block has biases.")
    head_transform: bool = option(True, "A dense layer, the activation and post_cls_cmd precede the output layer.")
    embedding_dropout_prob: float | None = option(
        None, "Dropout for d in pre_encoder_cmd. Unset: hidden_dropout_prob.", at_least=0, below=1
    )
    num_experts: int = option(0, "Routed experts in place of each feed-forward block. 0: none.", at_least=0)
    num_experts_per_token: int = option(2, "Experts that each token goes to.", at_least=1)
    expert_hidden_size: int = option(0, "An expert's width. 0: inner_hidden_size.", at_least=0)
    num_shared_experts: int = option(0, "Experts that every token goes to.", at_least=0)
    shared_expert_hidden_size: int = option(0, "A shared expert's width. 0: expert_hidden_size.", at_least=0)
    shared_expert_gate: bool = option(False, "A learnt sigmoid scales the shared experts' output.")
    num_dense_layers: int = option(0, "The first layers, which keep their plain block.", at_least=0)
    router_activation: str = option("softmax", "From a router's logits to weights.", choices=("softmax", "sigmoid"))
    router_pre_softmax: bool = option(True, "The softmax is over all experts, not only the chosen ones.")
    normalize_expert_weights: bool = option(True, "The chosen experts' weights add up to 1, if there are several.")
    expert_weight_scale: float = option(1.0, "Then they are multiplied by this.", above=0)
    num_expert_groups: int = option(1, "Equal groups of experts.", at_least=1)
    expert_groups_per_token: int = option(0, "A token's experts come from this many groups. 0: any.", at_least=0)
    expert_capacity_factor: float = option(
        0.0, "In training, an expert takes at most this times its even share of a batch. 0: no limit.", at_least=0
    )
    expert_drop_policy: str = option(
        "probs", "Which tokens a full expert drops: the least weighted, or the last.", choices=("probs", "position")
    )
    expert_aux_loss_coef: float = option(0.0, "Weight of the balance loss.", at_least=0)
    expert_bias: bool = option(False, "A bias, which training moves towards an even load, joins in the choice.")
    expert_bias_update_rate: float = option(0.001, "How far it moves at each step.", at_least=0)
    weight_sharing: bool = option(True, "As the option.")
    use_role: bool = option(False, "As the option.")
    context_attention: str = option("bidirectional", "As the option.", choices=("bidirectional", "causal"))

    # Format 1 of our checkpoints has the keys above. Those below are saved only where they differ from their
    # defaults, so a model that uses none of them opens in every release. Add new keys at the end.
    hub_family: str = option("", "The model_type that export_hf writes, where several would fit.")
    scale_embeddings: bool = option(False, "Token embeddings are multiplied by the square root of their width.")
    qk_norm: bool = option(
        False,
        "Each head's queries and keys are normalised, before they are rotated. "
        "With multi_latent_attention, their latent vectors are instead.",
    )
    query_pre_attn_scalar: float = option(
        0.0, "Attention scores are divided by the square root of this. 0: key_size.", at_least=0
    )
    attention_softcap: float = option(0.0, "tanh limits attention scores to this size. 0: off.", at_least=0)
    final_logit_softcap: float = option(0.0, "tanh limits the output logits to this size. 0: off.", at_least=0)
    sliding_window: int = option(0, "A token sees this many tokens back, itself included. 0: all.", at_least=0)
    window_pattern: str = option("S", "A letter for each layer, repeated: S has the sliding window, F sees all.")
    rope_pattern: str = option("R", "A letter for each layer, repeated: R has rotary positions, N has none.")
    rope_local_theta: float = option(
        0.0, "Layers with a sliding window use this base, with no scaling. 0: as the other layers.", at_least=0
    )
    partial_rotary_factor: float = option(1.0, "The share of each head that is rotated.", above=0, at_most=1)
    rope_interleaved: bool = option(False, "Rotation pairs neighbouring coordinates, not the two halves of a head.")
    rope_type: str = option(
        "llama3",
        "How rotary frequencies are scaled, as in transformers.",
        choices=("llama3", "linear", "dynamic", "yarn", "longrope"),
    )
    rope_attention_factor: float = option(1.0, "Rotated queries and keys are multiplied by this.", above=0)
    rope_beta_fast: float = option(
        32.0, "yarn: a frequency with more turns in the original context is left as it is.", above=0
    )
    rope_beta_slow: float = option(1.0, "yarn: one with fewer turns is divided by rope_factor.", above=0)
    rope_truncate: bool = option(True, "yarn: those two limits are rounded to whole coordinates.")
    rope_short_factors: str = option("", "longrope: a divisor for each frequency, separated by commas.")
    rope_long_factors: str = option("", "longrope: the same, for sequences beyond rope_original_positions.")
    pooler_act: str = option("tanh", "The activation after a classifier's pooling layer.", choices=("tanh", "relu"))
    multi_latent_attention: bool = option(
        False, "Keys and values are made from one small latent vector for each token, which is what the cache holds."
    )
    kv_lora_rank: int = option(512, "Latent attention: that vector's width.", at_least=1)
    q_lora_rank: int = option(0, "Latent attention: queries pass through a vector this wide. 0: none.", at_least=0)
    qk_rope_head_dim: int = option(
        64, "Latent attention: the part of key_size that is rotated, and whose key all the heads share.", at_least=2
    )
    experts_scoring_a_group: int = option(
        0, "A group's score is the sum of this many of its best. 0: as many as it would supply.", at_least=0
    )

    def __post_init__(self) -> None:
        head_size = self.hidden_size // self.num_attention_heads
        derived = {
            "inner_hidden_size": 4 * self.hidden_size,
            "emb_size": self.hidden_size,
            "key_size": head_size,
            "value_size": head_size,
            "num_key_value_heads": self.num_attention_heads,
        }
        for name, value in derived.items():
            object.__setattr__(self, name, getattr(self, name) or value)
        if self.num_experts:
            object.__setattr__(self, "expert_hidden_size", self.expert_hidden_size or self.inner_hidden_size)
            object.__setattr__(
                self, "shared_expert_hidden_size", self.shared_expert_hidden_size or self.expert_hidden_size
            )
        object.__setattr__(self, "emb_mapping_in", self.emb_mapping_in or self.emb_size != self.hidden_size)

    @property
    def attention_scale(self) -> float:
        """What the product of a query and a key is multiplied by."""
        return 1 / math.sqrt(self.query_pre_attn_scalar or self.key_size)

    @property
    def rotary_size(self) -> int:
        """How many coordinates of each head are rotated."""
        if self.multi_latent_attention:
            return self.qk_rope_head_dim
        return int(self.key_size * self.partial_rotary_factor)

    @property
    def cached_values(self) -> int:
        """How many numbers a layer's cache holds for each token."""
        if self.multi_latent_attention:
            return self.kv_lora_rank + self.qk_rope_head_dim
        return self.num_key_value_heads * (self.key_size + self.value_size)

    def window(self, depth: int) -> int:
        """The sliding window of a layer, or 0 if it sees everything."""
        is_sliding = self.window_pattern[depth % len(self.window_pattern)] == "S"
        return self.sliding_window if is_sliding else 0

    def is_rotary(self, depth: int) -> bool:
        """Whether a layer rotates its queries and keys."""
        return self.position_type == "rotary" and self.rope_pattern[depth % len(self.rope_pattern)] == "R"

    def has_experts(self, depth: int) -> bool:
        return self.num_experts > 0 and depth >= self.num_dense_layers

    def differences(self, other: "ModelConfig") -> list[str]:
        """The keys in which the same weights would compute something else."""
        return [name for name in KEYS if name not in _FREE_TO_CHANGE and getattr(self, name) != getattr(other, name)]

    def to_json(self) -> dict[str, Any]:
        """Without the keys that are options, which would then outrank the user's flags."""
        content = {}
        for name, value in dataclasses.asdict(self).items():
            is_unused_new_key = name in _KEYS_AFTER_FORMAT_1 and value == KEYS[name].default
            if name not in OPTIONS_IN_JSON and not is_unused_new_key:
                content[name] = value
        return content


KEYS = specs_of(ModelConfig)
LATENT_ATTENTION_KEYS = ("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim")
_KEYS_AFTER_FORMAT_1 = frozenset(list(KEYS)[list(KEYS).index("hub_family") :])


def unknown_keys(content: Mapping[str, Any]) -> list[str]:
    """The keys of a saved config that this release does not have. Ignoring one would misread the model."""
    return [name for name in content if name not in KEYS and name not in OPTIONS_IN_JSON]


def uses_keys_after_format_1(content: Mapping[str, Any]) -> bool:
    """Whether a release that reads only format 1 would compute something else from this saved config."""
    return any(name in _KEYS_AFTER_FORMAT_1 and name not in _FREE_TO_CHANGE for name in content)


def parse_factors(text: str) -> list[float]:
    """The value of rope_short_factors or rope_long_factors, with or without the brackets of a JSON list."""
    return [float(number) for number in text.strip("[] ").split(",")]


def parse_architecture(
    content: Mapping[str, Any], source: str, findings: Findings
) -> tuple[ModelConfig | None, dict[str, Any]]:
    """The architecture, or None if the JSON has problems, and the options that the JSON sets."""
    option_specs = {name: spec for name, spec in SPECS.items() if spec.is_in_json}
    specs = KEYS | option_specs
    values, problems = {}, []
    for name, given in content.items():
        if name not in specs:
            findings.warnings.append(f"{source}: {name} is not an architecture key.{did_you_mean(name, specs)}")
        elif given is not None:
            try:
                values[name] = specs[name].parse(given)
            except ValueError as error:
                problems.append(f"{source}, {name}: {error}")
    if missing := [name for name, spec in KEYS.items() if spec.required and content.get(name) is None]:
        problems.append(f"{source} lacks {', '.join(missing)}. Add what is missing.")
    options = {name: values.pop(name) for name in option_specs if name in values}
    architecture = None
    if not problems:
        architecture = ModelConfig(**values)
        problems = [f"{source}: {problem}" for problem in _inconsistencies(architecture, values)]
    findings.problems += problems
    return (None if problems else architecture), options


def _inconsistencies(config: ModelConfig, given: Mapping[str, Any]) -> list[str]:
    problems = []
    if config.hidden_size % config.num_attention_heads and not (given.get("key_size") and given.get("value_size")):
        problems.append(
            "hidden_size must be a multiple of num_attention_heads, unless key_size and value_size are set."
        )
    if config.num_hidden_layers % config.n_layer_per_block:
        problems.append("num_hidden_layers must be a multiple of n_layer_per_block.")
    if config.num_attention_heads % config.num_key_value_heads:
        problems.append("num_attention_heads must be a multiple of num_key_value_heads.")
    if config.type_vocab_size == 1:
        problems.append("type_vocab_size must be at least 2, for the context and the reply, or 0.")
    if not config.head_transform and config.emb_size != config.hidden_size:
        problems.append("an emb_size other than hidden_size needs head_transform.")
    for name in ("pre_encoder_cmd", "preprocess_cmd", "postprocess_cmd", "post_cls_cmd"):
        if set(getattr(config, name)) - set("nda"):
            problems.append(f"{name} may hold only the letters n (norm), d (dropout) and a (add the residual).")
    if not re.fullmatch("[SF]+", config.window_pattern):
        problems.append("window_pattern must be made of the letters S (sliding window) and F (full attention).")
    problems += _rotary_inconsistencies(config) + _latent_attention_inconsistencies(config)
    if config.num_experts:
        problems += _expert_inconsistencies(config)
    return problems


def _rotary_inconsistencies(config: ModelConfig) -> list[str]:
    problems = []
    if config.position_type == "rotary" and (config.rotary_size % 2 or not config.rotary_size):
        size = "qk_rope_head_dim" if config.multi_latent_attention else "key_size, also after partial_rotary_factor"
        problems.append(f"rotary positions need an even {size}.")
    if config.rope_high_freq_factor <= config.rope_low_freq_factor:
        problems.append("rope_high_freq_factor must be above rope_low_freq_factor.")
    if not re.fullmatch("[RN]+", config.rope_pattern):
        problems.append("rope_pattern must be made of the letters R (rotary positions) and N (none).")
    if config.rope_type == "longrope":
        count = config.rotary_size // 2
        for name in ("rope_short_factors", "rope_long_factors"):
            try:
                factors = parse_factors(getattr(config, name))
            except ValueError:
                factors = []
            if len(factors) != count or not all(factor > 0 for factor in factors):
                problems.append(f"{name} must be {count} positive numbers, one for each rotary frequency.")
    return problems


def _latent_attention_inconsistencies(config: ModelConfig) -> list[str]:
    if not config.multi_latent_attention:
        idle = [name for name in LATENT_ATTENTION_KEYS if getattr(config, name) != KEYS[name].default]
        return [f"{name} needs multi_latent_attention. Set that, or remove it." for name in idle]
    problems = []
    if config.key_size <= config.qk_rope_head_dim:
        problems.append(f"key_size includes qk_rope_head_dim, so it must be above {config.qk_rope_head_dim}.")
    if config.num_key_value_heads != config.num_attention_heads:
        problems.append("with multi_latent_attention each head has its own keys. Remove num_key_value_heads.")
    if config.partial_rotary_factor != 1:
        problems.append("with multi_latent_attention, set qk_rope_head_dim in place of partial_rotary_factor.")
    return problems


def _expert_inconsistencies(config: ModelConfig) -> list[str]:
    problems = []
    groups = config.expert_groups_per_token or config.num_expert_groups
    within_reach = config.num_experts * groups // config.num_expert_groups
    if config.num_experts % config.num_expert_groups:
        problems.append("num_experts must be a multiple of num_expert_groups.")
    if groups > config.num_expert_groups:
        problems.append("expert_groups_per_token must be at most num_expert_groups.")
    if config.experts_scoring_a_group > config.num_experts // config.num_expert_groups:
        problems.append("experts_scoring_a_group must be at most the number of experts in a group.")
    if config.num_experts_per_token > within_reach:
        problems.append(f"num_experts_per_token must be at most {within_reach}, the experts that a token can reach.")
    if config.num_dense_layers > config.num_hidden_layers - config.n_layer_per_block:
        problems.append("num_dense_layers leaves no layer for the experts. Lower it.")
    if config.num_experts_per_token == 1 and config.router_activation == "softmax" and not config.router_pre_softmax:
        problems.append(
            "a softmax over one chosen expert is always 1, and the router would not learn. Set router_pre_softmax."
        )
    return problems
