"""MindSpore Transformers' keys for large models: layouts, swapping, and kinds of attention."""

import json
from pathlib import Path

import pytest

from knover.config.hub_config import HubConfig
from knover.config.hub_rope import read_rope
from tests.compat.test_yaml import EXAMPLES, mindformers_plan
from tests.support import job_sh, losses, plan, run_conf, write

MODEL = "model.model_config."
STAGES = {"use_parallel": True, "parallel_config.data_parallel": 1, "parallel_config.pipeline_stage": 2}
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128, "mscale": 1, "mscale_all_dim": 1.0}
LATENT = {"multi_latent_attention": True, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12}


def model_keys(**keys):
    return {MODEL + name: json.dumps(value) for name, value in keys.items()}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            STAGES | {"parallel_config.micro_batch_num": 4, "recompute_config.recompute": [0, 1]},
            {"nproc_per_node": 2, "pp_degree": 2, "gradient_accumulation_steps": 4, "recompute_layers": 1},
        ),
        (STAGES | model_keys(num_layers=4, offset=[1, -1]), {"layers_per_stage": "+1,-1"}),
        (STAGES | model_keys(num_layers=4, offset=0), {"layers_per_stage": ""}),
        (STAGES | model_keys(num_layers=4, layers_per_stage=[1, 3], offset=0), {"layers_per_stage": "1,3"}),
        (
            STAGES | {"parallel_config.pipeline_stage": 1, "parallel_config.micro_batch_num": 4},
            {"pp_degree": 1, "gradient_accumulation_steps": 1},
        ),
        (STAGES | {"parallel_config.context_parallel": 2}, {"nproc_per_node": 4, "cp_degree": 2}),
        (
            {"use_parallel": True, "parallel_config.expert_parallel": 2, "moe_config.expert_num": 4},
            {"nproc_per_node": 8, "ep_degree": 2},
        ),
        ({"swap_config": "{swap: true}"}, {"activation_offloading": True, "offload_layers": ""}),
        (
            {"swap_config": "{swap: true, layer_swap: [{layers: [1]}], op_swap: [{op_name: attention, layers: [0]}]}"},
            {"activation_offloading": True, "offload_layers": "1,0"},
        ),
        ({"swap_config": "{swap: false, layer_swap: [{layers: [1]}]}"}, {"activation_offloading": False}),
        (model_keys(params_dtype="bfloat16"), {"weight_dtype": "bfloat16"}),
    ],
)
def test_options(changes, expected):
    options = mindformers_plan(changes).options
    assert {name: options[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"qk_layernorm": True}, {"qk_norm": True}),
        ({"use_sliding_window": False, "sliding_window": 8}, {"sliding_window": 0}),
        (
            {"num_layers": 3, "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
            {"sliding_window": 8, "window_pattern": "FSS"},
        ),
        ({"num_layers": 3, "use_sliding_window": True, "max_window_layers": 3}, {"sliding_window": 0}),
        (
            LATENT | {"kv_lora_rank": 32, "n_kv_heads": 4},
            {"multi_latent_attention": True, "key_size": 24, "value_size": 12, "kv_lora_rank": 32},
        ),
        (LATENT | {"multi_latent_attention": False}, {"multi_latent_attention": False, "key_size": 24}),
    ],
)
def test_architecture(keys, expected):
    config = mindformers_plan(model_keys(**keys)).model.architecture
    assert {name: getattr(config, name) for name in expected} == expected


def test_rope_scaling_is_read_as_in_a_models_own_config():
    config = mindformers_plan(model_keys(rope_scaling=YARN)).model.architecture
    settings = YARN | {"rope_type": "yarn", "rope_theta": config.rope_theta}
    expected = read_rope(settings, HubConfig({"max_position_embeddings": 128}))
    assert {name: getattr(config, name) for name in expected} == expected
    assert config.max_position_embeddings == 512


def test_rope_scaling_extends_a_pretrained_model(tmp_path):
    base = pytest.importorskip("tests.pretrained.oracle").save_tiny(tmp_path / "base", "llama")
    scaling = "{rope_type: yarn, factor: 4, original_max_position_embeddings: 512}"
    text = f"run_mode: predict\nload_checkpoint: {base}\n{MODEL}rope_scaling: {scaling}\n"
    config = plan("interact", yaml_config=write(Path("a.yaml"), text)).model.architecture
    assert (config.rope_type, config.rope_factor, config.max_position_embeddings) == ("yarn", 4, 2048)


def test_axolotls_context_parallel_size(trained):
    text = f"base_model: {trained['UnifiedTransformer']}\ncontext_parallel_size: 2\n"
    text += f"datasets: [{{path: {EXAMPLES.parents[1] / 'data' / 'example' / 'train.tsv'}}}]\n"
    assert plan("train", yaml_config=write(Path("a.yaml"), text), nproc_per_node=2).degrees.cp == 2


@pytest.mark.slow
def test_a_file_with_stages_swapping_and_latent_attention_trains_as_one_process_does():
    changes = model_keys(**LATENT, n_kv_heads=4, qk_layernorm=True, rope_scaling=YARN) | {"do_eval": False}
    mindformers_plan(changes | {"runner_config.gradient_accumulation_steps": 2})
    run_conf("a.yaml", save_path="alone", max_steps=3, log_steps=1).ok()
    mindformers_plan(changes | STAGES | {"parallel_config.micro_batch_num": 2, "swap_config": "{swap: true}"})
    job_sh(Path("a.yaml"), save_path="stages", max_steps=3, log_steps=1).ok()
    assert len(losses("alone")) == 3
    assert dict(losses("stages")) == pytest.approx(dict(losses("alone")), rel=2e-4)
