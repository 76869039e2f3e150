"""Every architecture key on every back end, cached and uncached, so that a key which one of them forgets fails."""

import pkgutil
import tempfile
import zlib
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from knover.backends import support
from knover.backends.base import Pass
from knover.backends.compiled.library import find_kernels
from knover.backends.onnx_backend import OnnxBackend
from knover.backends.onnx_graph import write_graph
from knover.backends.paddle_backend import PaddleBackend
from knover.common.registry import MODELS
from knover.common.steps import run_to_end
from knover.config.model_config import KEYS, ModelConfig
from knover.data.batch import Sequences, as_ints
from knover.data.record import Record
from knover.decoding.prefix_cache import PrefixCache
from knover.decoding.prompt_scores import prompt_logprobs
from knover.decoding.prompts import Prompt, PromptEncoder
from knover.decoding.session import Session
from knover.models.layers import Linear
from knover.models.nsp_model import NSPModel
from knover.models.options import NSPOptions, PlatoOptions
from knover.models.plato import Plato
from knover.models.unified_transformer import UnifiedTransformer
from knover.runtime import kernels
from knover.runtime.precision import Precision
from tests.support import TINY, output_rows, run, write_architecture

BASE = TINY | {"vocab_size": 40, "max_position_embeddings": 40}
ROTARY = {"position_type": "rotary", "context_attention": "causal", "rope_theta": 50.0}
# The longer prompt passes this limit, and the shorter one passes it while it is decoded.
SCALED = ROTARY | {"rope_factor": 4.0, "rope_original_positions": 8}
YARN = SCALED | {"rope_type": "yarn", "rope_original_positions": 32, "rope_beta_fast": 4.0}
LONGROPE = SCALED | {"rope_type": "longrope", "rope_short_factors": "1,1.5,2,3", "rope_long_factors": "2,3,5,8"}
WINDOWED = ROTARY | {"sliding_window": 3}
EXPERTS = {"num_experts": 6}
SHARED = EXPERTS | {"num_shared_experts": 1}
LATENT = ROTARY | {"multi_latent_attention": True, "key_size": 10, "qk_rope_head_dim": 4, "kv_lora_rank": 6}

# Each case is a key, a value for it, and the other keys that it needs to have an effect.
CASES = [
    ("hidden_size", 12, {}),
    ("num_hidden_layers", 3, {}),
    ("num_attention_heads", 4, {}),
    ("vocab_size", 50, {}),
    ("max_position_embeddings", 50, {}),
    ("type_vocab_size", 0, {}),
    *(("hidden_act", name, {}) for name in KEYS["hidden_act"].choices if name != "gelu"),
    ("latent_type_size", 4, {"model": Plato}),
    ("role_type_size", 5, {"use_role": True}),
    ("inner_hidden_size", 7, {}),
    ("emb_size", 6, {}),
    ("key_size", 6, {}),
    ("value_size", 5, {}),
    ("pre_encoder_cmd", "nd", {}),
    ("preprocess_cmd", "", {}),
    ("postprocess_cmd", "dan", {}),
    ("postprocess_cmd", "nda", {}),
    ("post_cls_cmd", "", {}),
    ("epsilon", 0.001, {"pre_encoder_cmd": "n"}),
    ("cls_bias", False, {}),
    ("n_layer_per_block", 2, {}),
    ("emb_mapping_in", True, {}),
    ("norm_type", "rms_norm", {}),
    ("position_type", "rotary", {}),
    ("position_type", "rotary", {"model": Plato}),
    ("rope_theta", 500.0, ROTARY),
    ("rope_factor", 2.0, SCALED),
    ("rope_low_freq_factor", 0.1, SCALED),
    ("rope_high_freq_factor", 1.5, SCALED),
    ("rope_original_positions", 32, SCALED),
    ("num_key_value_heads", 2, {"num_attention_heads": 4}),
    ("gated_mlp", True, {}),
    ("qkv_bias", False, {}),
    ("attention_output_bias", False, {}),
    ("mlp_bias", False, {}),
    ("head_transform", False, {}),
    ("num_experts", 3, {}),
    ("num_experts", 3, {"gated_mlp": True, "num_hidden_layers": 4, "n_layer_per_block": 2, "num_dense_layers": 1}),
    ("num_experts_per_token", 1, EXPERTS),
    ("expert_hidden_size", 5, EXPERTS),
    ("num_shared_experts", 2, EXPERTS),
    ("shared_expert_hidden_size", 5, SHARED),
    ("shared_expert_gate", True, SHARED),
    ("num_dense_layers", 1, EXPERTS),
    ("router_activation", "sigmoid", EXPERTS),
    ("router_pre_softmax", False, EXPERTS | {"normalize_expert_weights": False}),
    ("normalize_expert_weights", False, EXPERTS),
    ("expert_weight_scale", 2.5, EXPERTS),
    ("num_expert_groups", 2, EXPERTS | {"expert_groups_per_token": 1}),
    ("expert_groups_per_token", 2, EXPERTS | {"num_expert_groups": 3, "num_experts_per_token": 3}),
    ("expert_bias", True, EXPERTS),
    ("weight_sharing", False, {}),
    ("use_role", True, {}),
    ("context_attention", "causal", {}),
    ("scale_embeddings", True, {}),
    ("scale_embeddings", True, {"model": Plato}),
    ("qk_norm", True, ROTARY | {"norm_type": "rms_norm", "num_key_value_heads": 1}),
    ("qk_norm", True, {}),
    ("query_pre_attn_scalar", 2.0, {}),
    ("query_pre_attn_scalar", 2.0, {"qk_norm": True}),
    ("attention_softcap", 1.5, {}),
    ("final_logit_softcap", 1.5, {}),
    ("sliding_window", 3, ROTARY),
    ("sliding_window", 3, {"model": Plato}),
    ("window_pattern", "SF", WINDOWED),
    ("rope_pattern", "RN", ROTARY),
    ("rope_local_theta", 5.0, YARN | WINDOWED | {"window_pattern": "SF", "rope_attention_factor": 1.3}),
    ("partial_rotary_factor", 0.5, ROTARY),
    ("rope_interleaved", True, ROTARY),
    ("rope_interleaved", True, ROTARY | {"partial_rotary_factor": 0.5}),
    *(("rope_type", name, LONGROPE | {"rope_type": "llama3"}) for name in KEYS["rope_type"].choices[1:]),
    ("rope_attention_factor", 1.3, ROTARY | {"partial_rotary_factor": 0.5}),
    ("rope_beta_fast", 1.5, YARN),
    ("rope_beta_slow", 0.1, YARN),
    ("rope_truncate", False, YARN),
    ("rope_short_factors", "2,2,2,2", LONGROPE),
    ("rope_long_factors", "2,2,2,2", LONGROPE),
    ("pooler_act", "relu", {"model": NSPModel}),
    ("multi_latent_attention", True, LATENT | {"multi_latent_attention": False}),
    ("multi_latent_attention", True, LATENT | {"multi_latent_attention": False, "model": Plato}),
    ("kv_lora_rank", 3, LATENT | WINDOWED | {"rope_pattern": "RN", "attention_softcap": 1.5}),
    ("q_lora_rank", 5, LATENT | YARN),
    ("qk_rope_head_dim", 6, LATENT | {"rope_interleaved": True}),
    ("qk_norm", True, LATENT | {"q_lora_rank": 5}),
    (
        "experts_scoring_a_group",
        1,
        EXPERTS | {"num_expert_groups": 3, "expert_groups_per_token": 1, "expert_bias": True},
    ),
]
STEPS = 4


def random_weight(name, shape):
    """The same weight has the same values in two models, so that only the key tells them apart."""
    return np.random.default_rng([zlib.crc32(name.encode()), *shape]).normal(0, 0.4, shape).astype(np.float32)


def build(model=UnifiedTransformer, **keys):
    heads = {Plato: PlatoOptions(use_nsp=True), NSPModel: NSPOptions()}.get(model)
    built = model(ModelConfig(**BASE | keys), heads, 0)
    for name, weight in built.named_parameters():
        weight.set_value(random_weight(name, weight.shape))
    built.eval()
    return built


def on_onnx(model, quantization="none", compiled=None):
    """`compiled` are knover's own kernels."""
    weights, folder = dict(model.named_parameters()), Path(tempfile.mkdtemp(dir="."))  # the last one is still mapped
    write_graph(folder, model, lambda name: weights[name].numpy(), quantization, compiled and compiled.instructions)
    return OnnxBackend(folder, model.config, compiled)


def prompt(length, latent_id):
    token_ids = np.random.default_rng(length).integers(40, size=length).tolist()
    types = [0] * (length - 1) + [1]
    return Prompt(Record(token_ids, types, list(range(length)), [1] * length, reply_start=length - 1), latent_id)


PROMPTS = [prompt(6, 0), prompt(11, 2)]
REPLIES = np.random.default_rng(0).integers(40, size=(4, STEPS))
PARENTS = as_ints([0, 0, 1, 1])


def uncached(model, backend, prompts):
    sequences = Sequences.of([item.record for item in prompts])
    if isinstance(model, NSPModel):
        return backend.logits(Pass(sequences, *model.layout(sequences)))
    latent_ids = as_ints(item.latent_id for item in prompts if model.has_latent)
    return backend.logits(Pass(sequences, model.layout(sequences), sequences.ends - 1, latent_ids))


def logits_of_whole_sequences(model, backend):
    """After the prompts alone, and after two replies to each."""
    replied = [
        Prompt(PROMPTS[parent].record.with_reply(reply), PROMPTS[parent].latent_id)
        for parent, reply in zip(PARENTS, REPLIES.tolist(), strict=True)
    ]
    return uncached(model, backend, PROMPTS + replied)


def logits_with_a_cache(model, backend, **limits):
    encoder = PromptEncoder(model, backend, **limits)
    session = Session(encoder)
    run_to_end(session.add_in_steps(encoder.encode(PROMPTS)))
    first = np.array(session.logits)
    for step in range(STEPS):
        run_to_end(session.advance_in_steps(np.arange(4) if step else PARENTS, REPLIES[:, step]))
    return np.concatenate([first, np.array(session.logits)])


def test_every_key_has_a_case():
    assert {key for key, _, _ in CASES} == set(KEYS) - support.TRAINING_KEYS


@pytest.mark.parametrize(("key", "value", "others"), CASES, ids=[f"{key}={value}" for key, value, _ in CASES])
def test_the_key_has_the_same_effect_on_every_back_end(key, value, others, monkeypatch):
    model, without_key = build(**others | {key: value}), build(**others)
    outline = pkgutil.resolve_name(MODELS[type(model).__name__].outline)(model.config, model.heads, 0)
    assert outline.weight_shapes() == model.weight_shapes()
    paddle = PaddleBackend(model, Precision())
    expected = logits_of_whole_sequences(model, paddle)
    unchanged = logits_of_whole_sequences(without_key, PaddleBackend(without_key, Precision()))
    assert expected.shape != unchanged.shape or np.abs(expected - unchanged).max() > 1e-4

    assert_close = partial(np.testing.assert_allclose, atol=5e-5, rtol=0)
    decodes = not isinstance(model, NSPModel)
    expected_with_cache = expected
    if model.config.rope_type == "dynamic":  # as in transformers, cached keys keep the rotation that they were given
        expected_with_cache = logits_with_a_cache(model, paddle)
    for name in ("CPU kernels", "ONNX", "ONNX with compiled kernels", "plain kernels"):
        if "ONNX" in name and model.config.multi_latent_attention:
            assert support.why_onnx_cannot(model.config)
            continue
        monkeypatch.setattr(kernels, "uses_cpu_kernels", lambda name=name: name == "CPU kernels")
        backend = PaddleBackend(model, Precision())
        if "ONNX" in name:
            backend = on_onnx(model, compiled=find_kernels() if "compiled" in name else None)
        assert_close(logits_of_whole_sequences(model, backend), expected, err_msg=name)
        if decodes:
            assert_close(logits_with_a_cache(model, backend), expected_with_cache, err_msg=f"{name}, cached")
        if decodes and name != "plain kernels":
            in_pieces = logits_with_a_cache(model, backend, step_tokens=3, prefix_cache=PrefixCache(backend, 2, 99))
            assert_close(in_pieces, expected_with_cache, err_msg=f"{name}, in pieces")


def test_training_keys_have_no_effect_on_inference():
    changed = dict.fromkeys(support.TRAINING_KEYS, 0.3) | {"hub_family": "llama", "expert_drop_policy": "position"}
    first, second = (
        logits_of_whole_sequences(model, PaddleBackend(model, Precision()))
        for model in (build(**EXPERTS), build(**EXPERTS | changed))
    )
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("keys", [WINDOWED | {"window_pattern": "SF"}, LONGROPE, SCALED | {"rope_type": "dynamic"}])
def test_onnx_encodes_a_long_causal_prompt_in_chunks(keys, monkeypatch):
    model = build(**keys)
    backend = on_onnx(model)
    expected = logits_of_whole_sequences(model, backend), logits_with_a_cache(model, backend)
    sizes, run_graph = [], backend._run
    monkeypatch.setattr(
        backend, "_run", lambda part, *rest: sizes.append(len(part.layout.slots)) or run_graph(part, *rest)
    )
    backend.tokens_per_pass = 4
    np.testing.assert_allclose(logits_of_whole_sequences(model, backend), expected[0], atol=5e-5)
    np.testing.assert_allclose(logits_with_a_cache(model, backend), expected[1], atol=5e-5)
    assert max(sizes) == 4


@pytest.mark.parametrize("keys", [LONGROPE, SCALED | {"rope_type": "dynamic"}])
def test_a_chat_does_not_reuse_keys_that_were_rotated_for_a_shorter_sequence(keys):
    model = build(**keys)
    backend = PaddleBackend(model, Precision())
    encoder = PromptEncoder(model, backend, PrefixCache(backend, block_size=1, num_blocks=99))
    for length in (1, 5, 7):
        turn = Prompt(PROMPTS[0].record.with_reply([3] * length), 0)
        (encoded,) = encoder.encode([turn])
        np.testing.assert_allclose(encoded.logits, uncached(model, backend, [turn]), atol=5e-5)


@pytest.mark.parametrize("keys", [LONGROPE, SCALED | {"rope_type": "dynamic"}])
def test_a_prompt_is_scored_in_chunks_with_the_rotation_of_its_whole_length(keys):
    model, record = build(**keys), PROMPTS[1].record
    backend, tokens = PaddleBackend(model, Precision()), Sequences.of([record])
    logits = backend.logits(Pass(tokens, model.layout(tokens), np.arange(10)))
    expected = logits[np.arange(10), record.token_ids[1:]] - np.logaddexp.reduce(logits, axis=1)
    tokenizer = SimpleNamespace(bytes_of=lambda token_id: b"")
    found = run_to_end(prompt_logprobs(model, backend, tokenizer, record, num_top=0, step_tokens=6))
    np.testing.assert_allclose([token.logprob for token in found], expected, atol=5e-5)


def test_experts_in_int8_are_close():
    model = build(num_experts=16, num_experts_per_token=1, gated_mlp=True)  # most experts get no token in a step
    exact = logits_with_a_cache(model, PaddleBackend(model, Precision()))
    assert 0 < np.abs(logits_with_a_cache(model, on_onnx(model, "int8")) - exact).max() < 0.05


def test_a_declared_pooled_head_may_have_any_number_of_outputs():
    model = build(NSPModel)
    model.nsp_head.classifier = Linear(16, 7)
    model.nsp_head.classifier.weight.set_value(random_weight("classifier", [16, 7]))
    found = logits_of_whole_sequences(model, on_onnx(model))
    assert found.shape == (6, 7)
    np.testing.assert_allclose(found, logits_of_whole_sequences(model, PaddleBackend(model, Precision())), atol=5e-5)


@pytest.mark.parametrize("unknown", ["key", "weight"])
def test_onnx_refuses_what_it_does_not_know_and_auto_then_uses_paddle(unknown, training, tmp_path, monkeypatch):
    architecture = write_architecture(tmp_path / "model.json", qk_norm=True)
    run("train", **training | {"config_path": architecture, "max_steps": 1}, do_eval=False).ok()
    options = {"init_params": training["save_path"] / "latest", "infer_file": training["valid_file"], "max_dec_len": 4}
    run("infer", **options, backend="paddle").ok()
    expected = output_rows("output")

    if unknown == "key":
        monkeypatch.setattr(support, "ONNX_KEYS", support.ONNX_KEYS - {"qk_norm"})
    else:  # the key is listed, but the graph has no nodes for it
        monkeypatch.setattr("knover.backends.onnx_attention.Attention._head_norm", lambda _, states, *rest: states)
    cause = {"key": "qk_norm=True", "weight": "attention.key_norm.weight"}[unknown]
    run("infer", **options, backend="onnx").refused(cause, "use Paddle")
    run("save_inference_model", init_params=options["init_params"]).refused(cause)
    assert "Back end: Paddle." in run("infer", **options).ok().out
    assert output_rows("output") == expected
