"""export_hf, against transformers."""

import json
from pathlib import Path

import pytest
from safetensors import safe_open

from tests.pretrained.oracle import (
    CHATS,
    DECODERS,
    assert_same_classes,
    assert_same_logits,
    load,
    save_tiny,
    slow_except,
    torch,
    transformers,
    write_chats,
)
from tests.support import ROOT, output_rows, run, write

SEQUENCE_CLASSIFIER = "AutoModelForSequenceClassification"


@pytest.fixture
def rows(tmp_path):
    return write_chats(tmp_path / "rows.tsv", CHATS)


def load_whole(folder, kind="AutoModelForCausalLM"):
    model, report = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("name", slow_except(DECODERS, "llama 3", "qwen3 moe", "gemma3", "phi3", "gpt2"))
def test_a_checkpoint_of_each_family_comes_back_as_it_was(name, rows, tmp_path):
    folder = save_tiny(tmp_path / "model", name)
    run("train", init_params=folder, train_file=rows, do_eval=False, max_steps=1, lr=0, save_path="out").ok()
    run("export_hf", init_params="out/latest", save_path="exported").ok()
    original, exported = load(folder), load_whole("exported")
    assert type(exported) is type(original)
    rounding = 2e-7 if "gemma" in name else 0  # we add 1 to its norms
    torch.testing.assert_close(exported.state_dict(), original.state_dict(), rtol=0, atol=rounding)
    assert_same_logits(folder, rows, ["paddle"], theirs=load("exported"))


def test_shards_in_bfloat16(tmp_path):
    folder = save_tiny(tmp_path / "model", "phi3", dtype="bfloat16")
    run("export_hf", init_params=folder, save_path="exported", export_dtype="bf16", max_shard_size="30KB").ok()
    index = json.loads(Path("exported/model.safetensors.index.json").read_text())
    shards = sorted(Path("exported").glob("*.safetensors"))
    assert len(shards) > 2
    assert {shard.name for shard in shards} == set(index["weight_map"].values())
    sizes = []
    for shard in shards:
        with safe_open(shard, "pt") as file:
            sizes.append(sum(file.get_tensor(key).nbytes for key in file.keys()))  # noqa: SIM118
    assert max(sizes) <= 30_000
    assert sum(sizes) == index["metadata"]["total_size"]
    exported = load_whole("exported")
    assert exported.dtype == torch.bfloat16
    torch.testing.assert_close(exported.float().state_dict(), load(folder).state_dict(), rtol=0, atol=0)
    run("export_hf", init_params=folder, save_path="new", max_shard_size="large").refused("such as 500MB")


@pytest.mark.parametrize("job", ["export_hf", "export_peft"])
@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert"])
def test_a_reranker_becomes_a_cross_encoder(name, job, rows, tmp_path):
    base = save_tiny(tmp_path / "model", name)
    training = {"train_file": write(tmp_path / "train.tsv", "src\ttgt\nHi!\tHello.\nTea?\tYes.\n"), "do_eval": False}
    rank = 2 if job == "export_peft" else 0
    run("train", init_params=base, **training, max_steps=3, lr=0.02, lora_rank=rank, save_path="out").ok()
    run(job, init_params="out/latest", save_path="exported").ok()
    if job == "export_hf":
        model = load_whole("exported", SEQUENCE_CLASSIFIER)
    else:
        model = pytest.importorskip("peft").PeftModel.from_pretrained(
            load(base, SEQUENCE_CLASSIFIER, num_labels=1), "exported"
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    inputs = tokenizer(
        [" [SEP] ".join(turns) for turns in CHATS], ["It is fine."] * 3, padding=True, return_tensors="pt"
    )
    expected = model.eval()(**inputs).logits[:, 0].sigmoid().tolist()
    for checkpoint in ("out/latest", "exported"):
        run("infer", init_params=checkpoint, infer_file=rows).ok()
        assert [float(row[0]) for row in output_rows("output")] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["bert classifier", "roberta", "distilbert"])
def test_a_classifier_keeps_its_labels(name, tmp_path):
    base = save_tiny(tmp_path / "model", name)
    rows = write(tmp_path / "train.tsv", "src\tlabel\nMy card is gone.\tlost, stolen\nPay me back.\trefund\n")
    training = {"model": "Classifier", "train_file": rows, "do_eval": False, "max_steps": 3, "lr": 0.02}
    run("train", init_params=base, **training, lora_rank=2, save_path="out").ok()
    run("export_hf", init_params="out/latest", save_path="exported").ok()
    assert load_whole("exported", SEQUENCE_CLASSIFIER).config.id2label == {0: "lost, stolen", 1: "refund"}
    assert_same_classes("out/latest", "exported")
    assert_same_classes("exported", "exported")
    run("export_peft", init_params="out/latest", save_path="adapters").ok()
    assert_same_classes("adapters", "exported")


def test_a_released_checkpoint_finds_its_family(rows):
    """Checkpoints of format 1 do not record it."""
    checkpoint = ROOT / "tests" / "released" / "format_1" / "chat"
    run("export_hf", init_params=checkpoint, save_path="exported").ok()
    assert_same_logits(checkpoint, write_chats(Path("one.tsv"), CHATS[:1]), ["paddle"], theirs=load("exported"))


def test_what_transformers_cannot_hold_is_refused(rows, tmp_path):
    run("export_hf", init_params=save_tiny(tmp_path / "encoder", "roberta"), save_path="new").refused("no trained head")
    folder = save_tiny(tmp_path / "model", "llama")
    training = {"train_file": rows, "do_eval": False, "max_steps": 1}
    run("train", init_params=folder, **training, save_path="out").ok()
    config = json.loads(Path("out/latest/config.json").read_text()) | {"final_logit_softcap": 5}
    tokenizer = {"tokenizer": "HuggingFaceTokenizer", "vocab_path": folder / "tokenizer.json"}
    new_model = {"model": "UnifiedTransformer", "context_attention": "causal", **tokenizer}
    run("train", **new_model, config_path=write(Path("own.json"), json.dumps(config)), **training, save_path="own").ok()
    run("export_hf", init_params="own/latest", save_path="new").refused("no place for its final_logit_softcap")
    assert not Path("new").exists()
