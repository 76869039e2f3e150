"""LoRA adapters in peft's format, in both directions, against peft."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.pretrained.oracle import CHATS, assert_same_logits, edit_json, load, save_tiny, torch, write_chats
from tests.support import run, weights, write

peft = pytest.importorskip("peft")


@pytest.fixture
def rows(tmp_path):
    return write_chats(tmp_path / "rows.tsv", CHATS)


def train_adapters(base, rows, **options):
    options = {"lora_rank": 2, "lora_alpha": 6, "lr": 0.05, "max_steps": 3, "save_path": "out"} | options
    run("train", init_params=base, train_file=rows, do_eval=False, **options).ok()
    return f"{options['save_path']}/latest"


def save_peft_adapters(base, **settings):
    model = peft.get_peft_model(load(base), peft.LoraConfig(**{"r": 2, "lora_alpha": 5} | settings))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained("adapters")
    return model.eval()


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3", {}),
        ("gpt2", {}),
        ("phi3", {"lora_target_modules": "query,value,up,down"}),
        ("gemma2", {"lora_target_modules": "q_proj", "lora_modules_to_save": "embed_tokens,norm"}),
        ("llama 3", {"added_tokens": "<lake>", "load_in_4bit": True}),
        ("qwen3 moe", {}),
        ("mixtral", {}),
        ("deepseek v3", {}),
    ],
    ids=str,
)
def test_our_adapters_give_the_same_logits_in_peft_and_come_back(name, options, rows, tmp_path):
    base = save_tiny(tmp_path / "base", name)
    checkpoint = train_adapters(base, rows, **options)
    outcome = run("export_peft", init_params=checkpoint, save_path="adapters").ok()
    model = load(base)
    if "added_tokens" in options:
        assert "resize_token_embeddings(421)" in outcome.err
        model.resize_token_embeddings(421)
    model = peft.PeftModel.from_pretrained(model, "adapters").eval()
    assert_same_logits(checkpoint, rows, ["paddle"], theirs=model)
    assert_same_logits("adapters", rows, ["paddle"], theirs=model)
    with pytest.raises(AssertionError):  # the adapters do something
        assert_same_logits(base, rows, ["paddle"], theirs=model)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("phi3", {"target_modules": "all-linear"}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "bias": "all"}),
        (
            "mistral",
            {
                "target_modules": ["q_proj", "down_proj"],
                "layers_to_transform": [1],
                "rank_pattern": {"down_proj": 5},
                "alpha_pattern": {"q_proj": 11},
            },
        ),
        ("qwen2", {"target_modules": ["v_proj", "embed_tokens", "lm_head"]}),
        ("gemma3", {"target_modules": ["k_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
    ids=str,
)
def test_pefts_adapters_give_the_same_logits_here(name, settings, rows, tmp_path):
    model = save_peft_adapters(save_tiny(tmp_path / "base", name), **settings)
    assert_same_logits("adapters", rows, ["paddle"], theirs=model)


def test_training_goes_on_from_pefts_adapters(rows, tmp_path):
    model = save_peft_adapters(save_tiny(tmp_path / "base", "llama"), target_modules=["q_proj", "up_proj"])
    run("train", init_params="adapters", train_file=rows, do_eval=False, lr=0, max_steps=1, save_path="out").ok()
    shutil.rmtree("adapters")
    assert {name.split(".")[-2] for name in weights("out/latest")} == {"query", "up"}
    assert_same_logits("out/latest", rows, theirs=model)


def test_adapters_and_their_base_by_their_names_on_the_hub(rows, tmp_path, monkeypatch):
    """Both are in the hub library's cache, and the hub itself is out of reach."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = save_peft_adapters(save_tiny(tmp_path / "base", "llama"))
    edit_json(Path("adapters/adapter_config.json"), base_model_name_or_path="owner/base")
    for name in ("base", "adapters"):
        repository = tmp_path / "cache" / f"models--owner--{name}"
        write(repository / "refs" / "main", "c" * 40)
        shutil.move(name, repository / "snapshots" / ("c" * 40))
    assert_same_logits("owner/adapters", rows, ["paddle"], theirs=model)
    run("export_peft", init_params="owner/adapters", save_path="new").ok()
    config = json.loads(Path("new/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("owner/base", "c" * 40)


def test_adapters_that_we_would_compute_differently_are_refused(rows, tmp_path):
    base = save_tiny(tmp_path / "base", "llama")

    def evaluate(**options):
        return run("evaluate", init_params="adapters", eval_file=rows, **options)

    save_peft_adapters(base, use_dora=True)
    evaluate().refused("use_dora=True", "merge_and_unload")
    save_peft_adapters(base, modules_to_save=["embed_tokens", "lm_head"])
    evaluate().refused("ties them", "tie_word_embeddings")
    save_peft_adapters(base)
    evaluate(lora_base=save_tiny(tmp_path / "other", "llama 3")).refused("does not fit", "lora_base")
    shutil.move(base, "moved")
    evaluate().refused("does not exist", "Set lora_base")
    evaluate(lora_base="moved").ok()
    edit_json(Path("adapters/adapter_config.json"), init_lora_weights="pissa")
    evaluate(lora_base="moved").refused("init_lora_weights='pissa'")
    run("export_peft", init_params="moved", save_path="new").refused("no LoRA adapters", "export_hf")


def test_the_config_has_the_usual_names(rows, tmp_path):
    base = save_tiny(tmp_path / "base", "llama")
    run("export_peft", init_params=train_adapters(base, rows, lora_target_modules="query,down"), save_path="new").ok()
    config = json.loads(Path("new/adapter_config.json").read_text())
    assert (config["target_modules"], config["r"], config["lora_alpha"]) == (["down_proj", "q_proj"], 2, 6)
    model = peft.AutoPeftModelForCausalLM.from_pretrained("new")  # it finds the base by itself
    assert np.any([weight.any() for name, weight in model.named_parameters() if "lora_B" in name])
