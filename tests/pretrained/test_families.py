"""Tiny random models of each family, against transformers."""

import json
import shutil

import numpy as np
import paddle
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

from knover.checkpoint.families.table import FAMILIES, translate
from knover.commands.building import build_task
from knover.data.batch import Sequences
from knover.models.layout import Layout
from tests.pretrained.oracle import (
    CHATS,
    CLASSIFIERS,
    DECODERS,
    ENCODERS,
    LONGROPE,
    MIXTURES,
    TINY_MODELS,
    YARN,
    assert_same_classes,
    assert_same_logits,
    edit_json,
    load,
    our_replies,
    save_tiny,
    their_replies,
    torch,
    transformers,
    write_chats,
)
from tests.support import EXAMPLE, TOKENIZER, losses, output_rows, plan, run, weights, write


@pytest.fixture
def rows(tmp_path):
    return write_chats(tmp_path / "rows.tsv", CHATS)


def assert_same_replies(folder, rows, backend, **options):
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")  # or Qwen's rules apply
    ours = [reply["response_token_ids"] for reply in our_replies(folder, rows, 12, backend=backend, **options)]
    assert ours == their_replies(folder, CHATS, 12, eos_token_id=[0, 2], **options)


@pytest.mark.parametrize("name", DECODERS)
def test_logits_and_cached_greedy_replies(name, backend, rows, tmp_path):
    folder = save_tiny(tmp_path / "model", name)
    if name.startswith("deepseek") and backend == "onnx":
        run("infer", init_params=folder, infer_file=rows, backend=backend).refused("multi_latent_attention", "Paddle")
        assert "Back end: Paddle" in run("infer", init_params=folder, infer_file=rows, max_dec_len=2).ok().out
        return
    assert_same_logits(folder, rows, [backend])
    assert_same_replies(folder, rows, backend)
    if name.startswith(("llama", "gpt2", "qwen2")):
        assert_same_replies(folder, rows, backend, repetition_penalty=1.5)


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "dynamic", "factor": 8.0},
        YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False, "mscale": 2.0, "mscale_all_dim": 1.0},
        LONGROPE | {"original_max_position_embeddings": 20, "attention_factor": 1.3},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_each_rotary_scaling_and_its_export(scaling, tmp_path):
    positions = 20 if scaling["rope_type"] == "dynamic" else 256
    changes = {"head_dim": 4, "max_position_embeddings": positions, "rope_parameters": {"rope_theta": 500.0} | scaling}
    folder = save_tiny(tmp_path / "model", "llama", changes=changes)
    rows = write_chats(tmp_path / "rows.tsv", CHATS[1:2])  # one row: transformers' dynamic scaling remembers lengths
    assert_same_logits(folder, rows)
    run("export_hf", init_params=folder, save_path="exported").ok()
    assert_same_logits(folder, rows, ["paddle"], theirs=load("exported"))


@pytest.mark.parametrize("model_type", [name for name, family in FAMILIES.items() if not family.is_encoder])
def test_keys_that_a_config_leaves_out_have_the_defaults_of_transformers(model_type):
    sizes = {"hidden_size": 256, "num_attention_heads": 8, "num_hidden_layers": 30, "intermediate_size": 8}
    sizes |= {"vocab_size": 50, "max_position_embeddings": 5000}
    if model_type == "gpt2":
        sizes = {"n_embd": 256, "n_head": 8, "n_layer": 2, "n_positions": 50, "vocab_size": 50}
    elif model_type in ("mixtral", "qwen2_moe", "qwen3_moe"):
        sizes |= {"num_local_experts" if model_type == "mixtral" else "num_experts": 4, "num_experts_per_tok": 2}
        sizes |= {"moe_intermediate_size": 4, "shared_expert_intermediate_size": 4}
    if model_type == "deepseek_v3":
        sizes |= {"num_key_value_heads": 8}
    if model_type.startswith("qwen"):
        sizes |= {"use_sliding_window": True, "num_key_value_heads": 2}
    complete = transformers.AutoConfig.for_model(model_type, **sizes).to_dict()
    expected = translate(complete, "complete")
    assert translate({"model_type": model_type, **sizes}, "short").model_config("short") == expected.model_config("")
    assert set(expected.unread_keys) <= set(sizes)  # no key of a config as transformers saves it causes a warning


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_brings_its_labels(name, tmp_path):
    folder = save_tiny(tmp_path / "model", name)
    assert_same_classes(folder, folder)


@pytest.mark.parametrize(
    ("name", "tokenizer_class"), [("gpt2", "GPT2Tokenizer"), ("qwen2", "Qwen2Tokenizer"), ("roberta", None)]
)
def test_a_tokenizer_with_only_a_vocabulary_and_merges(name, tokenizer_class, rows, tmp_path):
    folder = save_tiny(tmp_path / "model", name)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    specials = ["<pad>", "<s>", "</s>", "<unk>", "<mask>"] if name == "roberta" else ["<|endoftext|>"]
    tokenizer.train([str(EXAMPLE / "dialogues.txt")], 410, show_progress=False, special_tokens=specials)
    tokenizer.save_model(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    if tokenizer_class:
        added = {"410": {"content": "<|im_start|>", "special": True}, "411": {"content": "<|im_end|>", "special": True}}
        added["412"] = {"content": "<think>", "special": False}
        settings = {"tokenizer_class": tokenizer_class, "added_tokens_decoder": added}
        write(folder / "tokenizer_config.json", json.dumps(settings))

    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    run("train", init_params=folder, train_file=rows, do_eval=False, max_steps=1, save_path="out").ok()
    text = "<think>I'LL pay $1,234.50  in the cafe\u0301.\n\n你好"
    for checkpoint in (folder, "out/latest"):
        ours = plan("evaluate", init_params=checkpoint, eval_file=rows).tokenizer
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)
        assert ours.record_style == ("pair" if name == "roberta" else "chat")
        assert ours.eos_id == (2 if name == "roberta" else 411)
    write(folder / "merges.txt", "not merges at all")
    run("evaluate", init_params=folder, eval_file=rows).refused("merges.txt", "Download them again")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sharded_half_precision_weights(dtype, rows, tmp_path):
    folder = save_tiny(tmp_path / "model", "llama 3", dtype=dtype, max_shard_size="20KB")
    shards = sorted(folder.glob("model-*.safetensors"))
    assert len(shards) > 2
    assert_same_logits(folder, rows)
    shards[1].write_bytes(shards[1].read_bytes()[:-5])
    run("evaluate", init_params=folder, eval_file=rows).refused(shards[1].name, "damaged")
    shards[1].unlink()
    run("evaluate", init_params=folder, eval_file=rows).refused(f"lacks {shards[1].name}")


def test_a_stored_output_layer_of_a_tied_model(rows, tmp_path):
    folder = save_tiny(tmp_path / "model", "llama")
    file, metadata = folder / "model.safetensors", {"format": "pt"}
    others = load_file(file)
    table = others.pop("model.embed_tokens.weight")
    save_file(others | {"lm_head.weight": table}, file, metadata)
    assert_same_logits(folder, rows)
    save_file(others | {"lm_head.weight": -table, "model.embed_tokens.weight": table}, file, metadata)
    run("evaluate", init_params=folder, eval_file=rows).refused("lm_head.weight of its own", "tie_word_embeddings")
    edit_json(folder / "config.json", tie_word_embeddings=False)
    assert_same_logits(folder, rows)


def test_rotary_settings_as_earlier_releases_wrote_them(rows, tmp_path):
    folder = save_tiny(tmp_path / "model", "llama 3")
    expected = plan("interact", init_params=folder).architecture
    scaling = json.loads((folder / "config.json").read_text())["rope_parameters"]
    edit_json(folder / "config.json", rope_parameters=None, rope_theta=scaling.pop("rope_theta"), rope_scaling=scaling)
    assert plan("interact", init_params=folder).architecture == expected


@pytest.mark.parametrize("name", ENCODERS)
def test_encoders(name, rows, tmp_path):
    folder = save_tiny(tmp_path / "model", name)
    has_mlm = name != "cross-encoder"
    job = plan("train", init_params=folder, train_file=rows, valid_file=rows, use_mlm=has_mlm)
    task, theirs = build_task(job), load(folder, TINY_MODELS[name][0])
    ours = task.model
    for example in job.data:
        record, sequences = example.record, Sequences.of([example.record])
        inputs = {"input_ids": torch.tensor([record.token_ids])}
        if name in ("bert", "cross-encoder"):
            inputs["token_type_ids"] = torch.tensor([record.type_ids])
        with paddle.no_grad(), torch.no_grad():
            expected = theirs(**inputs)
            embedded, layout = ours.transformer.embeddings(sequences), Layout.of(sequences, sequences.lengths)
            if has_mlm:
                logits = ours.lm_head(
                    ours.transformer.encode(embedded, sequences.pos_ids, layout, np.arange(len(record))),
                    ours.token_embeddings,
                )
                np.testing.assert_allclose(logits.numpy(), expected[0][0], atol=1e-3)
            if name == "bert":
                assert task.predict([example])[0]["score"] == pytest.approx(
                    expected[1].softmax(-1)[0, 0].item(), abs=1e-4
                )
            if name == "cross-encoder":
                assert task.predict([example])[0]["score"] == pytest.approx(expected[0].sigmoid().item(), abs=1e-4)


def test_an_encoders_record_is_its_tokenizers_own_pair(tmp_path):
    folder = save_tiny(tmp_path / "model", "bert")
    rows = write(tmp_path / "rows.tsv", "src\tknowledge\ttgt\nHi! [SEP] Who?\tI cook.\tMe, [CLS].\n")
    (example,) = plan("evaluate", init_params=folder, eval_file=rows).data
    expected = transformers.AutoTokenizer.from_pretrained(folder)(
        "I cook. [SEP] Hi! [SEP] Who?", "Me, [ CLS ].", return_token_type_ids=True
    )
    assert (example.record.token_ids, example.record.type_ids) == (expected["input_ids"], expected["token_type_ids"])


def test_any_reranker_ranks_any_generator(trained, rows, tmp_path):
    training = {"train_file": EXAMPLE / "valid.tsv", "valid_file": rows, "max_steps": 2, "log_steps": 1, "lr": 1e-3}
    assert (
        "nsp_head.classifier"
        in run("train", init_params=save_tiny(tmp_path / "encoder", "roberta"), **training, save_path="r").ok().out
    )
    assert len(losses("r")) == 2
    shutil.rmtree("encoder")
    generators = (save_tiny(tmp_path / "llama", "llama"), trained["Plato"])
    for generator in generators:
        for reranker in ("r/latest", trained["NSPModel"]):
            (best,) = our_replies(generator, write_chats(tmp_path / "one.tsv", CHATS[:1]), 8, nsp_init_params=reranker)
            if (generator, reranker) != (trained["Plato"], trained["NSPModel"]):  # those two share their pieces
                pair = write(tmp_path / "pair.tsv", f"src\ttgt\nHi!\t{' '.join(best['response'].split())}\n")
                run("infer", init_params=reranker, infer_file=pair).ok()
                assert best["nsp_score"] == pytest.approx(float(output_rows("output")[0][0]), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "setting", "words"),
    [
        ("llama", {"rope_parameters": {"rope_type": "proportional"}}, "rope_type='proportional'"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "relu2"}, "hidden_act"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"model_type": "mamba"}, "model_type='mamba'"),
        ("llama", {"num_hidden_layers": 1}, "layers.1."),
        ("llama", {"tie_word_embeddings": False}, "lacks lm_head.weight"),
        ("qwen2", {"layer_types": ["linear_attention", "full_attention"]}, "layer_types"),
        ("qwen3 moe", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("deepseek v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek v3", {"num_experts_per_tok": 1}, "norm_topk_prob"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
    ],
    ids=str,
)
def test_a_setting_that_would_change_the_logits_is_refused_by_name(name, setting, words, rows, tmp_path):
    folder = save_tiny(tmp_path / "model", name)
    edit_json(folder / "config.json", **setting)
    run("evaluate", init_params=folder, eval_file=rows).refused(words)


def test_wrong_confs(rows, tmp_path):
    llama, bert = save_tiny(tmp_path / "llama", "llama"), save_tiny(tmp_path / "bert", "bert")
    run("evaluate", init_params=llama, eval_file=rows, model="Plato").refused("latent.embedding")
    run("evaluate", init_params=llama, eval_file=rows, model="PlatoKAG").refused("Set model=UnifiedTransformer")
    run("evaluate", init_params=bert, eval_file=rows, model="UnifiedTransformer").refused("Set model=NSPModel")
    run("evaluate", init_params=llama, eval_file=rows, **TOKENIZER).refused("unset vocab_path")
    run("evaluate", init_params=llama, eval_file=rows, max_src_len=300).refused("max_position_embeddings")
    run("pre_numericalize", init_params=llama, input_file=rows, output_file="ids").refused("reads text")
    run("interact", init_params=llama, system_prompt="Be brief. " * 200).refused(
        "shorten the system turn or system_prompt"
    )
    edit_json(llama / "config.json", logit_cap=30)
    assert "logit_cap" in run("evaluate", init_params=llama, eval_file=rows).ok().err
    (llama / "model.safetensors").rename(llama / "pytorch_model.bin")
    run("evaluate", init_params=llama, eval_file=rows).refused("Only safetensors")


@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixture_of_experts(name, rows, tmp_path):
    folder = save_tiny(tmp_path / "model", name)
    assert "int8" in run("infer", init_params=folder, infer_file=rows, quantization="int8", max_dec_len=4).ok().out
    assert (
        "warning"
        not in run(
            "train", init_params=folder, train_file=rows, valid_file=rows, lora_rank=2, max_steps=2, save_path="lora"
        )
        .ok()
        .err
    )
    assert any(".experts.1.up.lora_b" in name and weight.any() for name, weight in weights("lora/latest").items())


def test_the_balance_loss_weighs_what_it_does_in_transformers(tmp_path):
    folder = save_tiny(tmp_path / "model", "mixtral")
    edit_json(folder / "config.json", output_router_logits=True, router_aux_loss_coef=0.02)
    shape = plan("interact", init_params=folder).architecture
    even_load = (10 * torch.eye(shape.num_experts),)  # where ours is 1
    balance = transformers.models.mixtral.modeling_mixtral.load_balancing_loss_func
    theirs = 0.02 * balance(even_load, shape.num_experts, shape.num_experts_per_token).item()
    assert shape.expert_aux_loss_coef == pytest.approx(theirs)
