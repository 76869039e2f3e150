"""Latent attention and DeepSeek-V3, beyond the comparisons that every family gets."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from knover.checkpoint.families.table import translate
from knover.commands.building import build_task
from knover.parallel.memory import cache_memory
from tests.pretrained.oracle import (
    CHATS,
    assert_same_logits,
    edit_json,
    load,
    our_replies,
    save_tiny,
    their_replies,
    torch,
    write_chats,
)
from tests.support import metrics, plan, run, weights, write_architecture


@pytest.fixture
def rows(tmp_path):
    return write_chats(tmp_path / "rows.tsv", CHATS)


@pytest.fixture
def folder(tmp_path):
    return save_tiny(tmp_path / "model", "deepseek v3")


def test_the_cache_holds_only_the_latent_vector_and_the_rotary_key(folder, rows):
    job = plan("infer", init_params=folder, infer_file=rows)
    backend = build_task(job).backend
    cache = backend.cache(num_slots=3, length=10, growth=0)
    held = sum(store.numpy().nbytes for store in cache._keys + cache._values)
    per_token = 2 * (14 + 8) * 4  # layers, kv_lora_rank, qk_rope_head_dim, float32
    assert held / 30 == backend.cache_bytes_per_token == cache_memory(job.architecture, job.degrees, 1) == per_token


def test_the_cache_budget_changes_no_reply(folder, rows):
    roomy, tight = (our_replies(folder, rows, 6, max_cache_tokens=budget) for budget in (1000, 20))
    assert [reply["response_token_ids"] for reply in tight] == [reply["response_token_ids"] for reply in roomy]


def test_gradients_are_those_of_transformers(folder, tmp_path):
    rows = write_chats(tmp_path / "one.tsv", CHATS[:1])
    options = {"init_params": folder, "train_file": rows, "do_eval": False, "max_steps": 1, "log_steps": 1}
    (example,) = plan("train", **options).data
    run("train", **options, save_path="out").ok()
    model, token_ids = load(folder), torch.tensor([example.record.token_ids])
    labels = token_ids.clone()
    labels[:, : -len(example.record.reply_ids)] = -100
    model(token_ids, labels=labels).loss.backward()
    expected = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm().item()
    assert metrics("out")[0]["grad_norm"] == pytest.approx(expected, rel=1e-4)


def test_adapters_that_stay_apart_from_a_quantised_base_decode_with_the_cache(folder, rows):
    lora = {
        "lora_rank": 2,
        "lr": 0.05,
        "max_steps": 2,
        "lora_target_modules": "kv_b_proj,q_a_proj",
        "load_in_8bit": True,
    }
    run("train", init_params=folder, train_file=rows, do_eval=False, save_path="out", **lora).ok()
    assert {name.split(".")[4] for name in weights("out/latest")} == {"kv_up", "query_down"}
    run("merge_lora", init_params="out/latest", load_in_8bit=True, save_path="merged").ok()
    run("export_hf", init_params="merged", save_path="exported").ok()
    ours = our_replies("out/latest", rows, 8, load_in_8bit=True, weight_dtype="float32")
    expected = their_replies("exported", CHATS, 8, eos_token_id=[0, 2])
    assert [reply["response_token_ids"] for reply in ours] == expected


def test_lora_names_the_matrices_that_the_model_has(folder, rows):
    options = {"init_params": folder, "train_file": rows, "do_eval": False, "lora_rank": 2}
    run("train", **options, lora_target_modules="q_proj,v_proj").refused("has no v_proj", "kv_down, kv_up")


def test_a_model_without_experts_and_its_export(rows, tmp_path):
    dense = save_tiny(tmp_path / "dense", "deepseek v3", changes={"first_k_dense_replace": 2})
    run("export_hf", init_params=dense, save_path="exported").ok()
    assert_same_logits(dense, rows, ["paddle"], theirs=load("exported"))
    scaling = json.loads(Path("exported/config.json").read_text())["rope_scaling"]
    assert (scaling["mscale"], scaling["mscale_all_dim"]) == (1.3, 0.707)
    run("export_gguf", init_params=dense, save_path="model.gguf").refused("does not write that family")


def test_only_the_layers_that_predict_further_tokens_are_left_out(folder, rows):
    expected, file = load(folder), folder / "model.safetensors"
    extra = {"model.layers.2.eh_proj.weight": np.ones((24, 48), np.float32)}
    save_file(load_file(file) | extra, file, {"format": "pt"})
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    assert_same_logits(folder, rows, ["paddle"], theirs=expected)
    edit_json(folder / "config.json", num_nextn_predict_layers=0)
    run("evaluate", init_params=folder, eval_file=rows).refused("layers.2.eh_proj")


def test_a_config_in_the_form_of_deepseeks_own_code():
    scaling = {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}
    content = {"model_type": "deepseek_v3", "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
    content |= {"hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61, "num_attention_heads": 128}
    content |= {"vocab_size": 129280, "max_position_embeddings": 163840, "ep_size": 1, "moe_layer_freq": 1}
    content |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "aux_loss_alpha": 0.001, "seq_aux": True}
    translation = translate(content | {"rope_scaling": scaling | {"original_max_position_embeddings": 4096}}, "")
    config = translation.model_config("")
    assert not translation.unread_keys
    assert (config.cached_values, config.rope_attention_factor) == (576, 1)
    assert config.attention_scale == pytest.approx((0.1 * np.log(40) + 1) ** 2 / np.sqrt(192))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"kv_lora_rank": 8}, "kv_lora_rank needs multi_latent_attention"),
        ({"multi_latent_attention": True}, "must be above 64"),
        ({"multi_latent_attention": True, "qk_rope_head_dim": 3, "position_type": "rotary"}, "even qk_rope_head_dim"),
        ({"multi_latent_attention": True, "qk_rope_head_dim": 4, "num_key_value_heads": 1}, "num_key_value_heads"),
        ({"num_experts": 4, "num_expert_groups": 2, "experts_scoring_a_group": 3}, "experts_scoring_a_group"),
    ],
    ids=str,
)
def test_wrong_architectures(keys, words, training):
    run("train", **training | {"config_path": write_architecture(Path("wrong.json"), **keys)}).refused(words)
