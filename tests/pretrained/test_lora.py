import shutil
import sys

import pytest

from tests.pretrained.oracle import (
    our_replies,
    save_tiny,
    their_replies,
    write_chats,
)
from tests.support import MODELS, ROOT, evaluation, losses, run, same_bits, shell, weights

CHATS = [["Hi!"], ["Is it raining?", "Not yet.", "Shall we walk?"]]


@pytest.fixture
def lora(training):
    names = ("train_file", "valid_file", "batch_size", "lr", "max_steps", "log_steps", "save_path")
    return {name: training[name] for name in names} | {"lora_rank": 2, "lora_alpha": 6, "lora_dropout": 0.1}


def loss_of(checkpoint, **options):
    run("evaluate", init_params=checkpoint, eval_file="valid.tsv", **options).ok()
    return evaluation("output")["loss"]


@pytest.mark.parametrize("model", MODELS)
def test_every_model_trains_resumes_and_merges(model, lora, trained):
    base = shutil.copytree(trained["UnifiedTransformer"], "base")
    options = lora | {
        "model": model,
        "init_params": base,
        "resume_training": True,
        "ema_decay": 0.5,
        "use_recompute": True,
    }
    run("train", **options).ok()
    run("train", **options | {"save_path": "halves", "max_steps": 3}).ok()
    run("train", **options | {"save_path": "halves"}).ok()
    assert same_bits("out/latest", "halves/latest")

    saved = weights("out/latest")
    assert not set(saved) & set(weights(base))
    assert sum(name.endswith("lora_b") and saved[name].any() for name in saved) == 12
    run("merge_lora", init_params="out/latest", save_path="merged").ok()
    validated = losses("out", "valid")[-1][1]
    assert loss_of("out/latest") == pytest.approx(validated, rel=1e-4)
    shutil.rmtree(base)
    assert loss_of("merged") == pytest.approx(validated, rel=1e-4)


def test_adapters_start_as_no_change_and_go_where_they_are_asked(lora, trained):
    run("train", **lora | {"lr": 0}, init_params=trained["UnifiedTransformer"], lora_target_modules="q_proj, down").ok()
    assert losses("out", "valid")[0][1] == pytest.approx(loss_of(trained["UnifiedTransformer"]), rel=1e-6)
    assert {name.split(".")[-2] for name in weights("out/latest")} == {"query", "down"}


def test_training_goes_on_from_adapters_with_or_without_lora(lora, trained):
    run("train", **lora, init_params=trained["Plato"]).ok()
    for rank in (2, 0):
        run("train", **lora | {"lr": 0, "lora_rank": rank, "save_path": f"rank{rank}"}, init_params="out/latest").ok()
        assert loss_of(f"rank{rank}/latest") == pytest.approx(loss_of("out/latest"), rel=1e-5)
        assert ("lm_head.bias" in weights(f"rank{rank}/latest")) == (rank == 0)
    run("train", **lora | {"lora_rank": 0}, resume_training=True).refused("lora_rank must stay")
    run("train", **lora | {"lora_alpha": 1}, resume_training=True).refused("would rescale")
    run("train", **lora | {"lora_rank": 3}, resume_training=True).refused("lora_rank")


def test_a_base_that_has_moved_or_changed_is_noticed(lora, trained):
    run("train", **lora, init_params=shutil.copytree(trained["UnifiedTransformer"], "base")).ok()
    expected = loss_of("out/latest")
    shutil.move("base", "moved")
    run("interact", init_params="out/latest").refused("is gone", "lora_base")
    assert loss_of("out/latest", lora_base="moved") == expected
    run("train", **lora | {"lora_rank": 0, "save_path": "other"}, init_params="moved").ok()
    shutil.move("other/latest", "base")
    run("interact", init_params="out/latest").refused("other weights")


def test_wrong_confs(lora, training, trained):
    base = {"init_params": trained["Plato"]}
    run("train", **training, lora_rank=2).refused("needs trained weights")
    run("train", **lora, **base, lora_target_modules="qurey").refused("Did you mean query?")
    run("train", **lora, **base, lora_target_modules="gate").refused("has no gate")
    run("train", **training).ok()
    run("train", **lora, init_params="out/best", overwrite_save_path=True).refused("the adapters will need")
    run("merge_lora", **base, save_path="new").refused("nothing to merge")
    run("export_hf", **base, save_path="new").refused("cannot be exported")
    run("export_hf", **base, save_path="out").refused("new or empty")


@pytest.mark.parametrize(("name", "rank"), [("llama 3", 2), ("gpt2", 2), ("llama", 0)])
def test_a_fine_tune_gives_the_same_replies_in_transformers(name, rank, lora, tmp_path):
    folder = save_tiny(tmp_path / "model", name, **({"template": None} if name == "gpt2" else {}))
    rows = write_chats(tmp_path / "rows.tsv", CHATS)
    run("train", **lora | {"lora_rank": rank}, init_params=folder).ok()
    shell(
        sys.executable,
        ROOT / "knover" / "tools" / "export_hf.py",
        "--init_params",
        "out/latest",
        "--save_path",
        "exported",
    ).ok()
    tuned = our_replies("out/latest", rows, 10)
    assert tuned != our_replies(folder, rows, 10)
    assert [reply["response_token_ids"] for reply in tuned] == their_replies("exported", CHATS, 10)


def test_plato_starts_from_a_chat_model(lora, tmp_path):
    import knover

    save_tiny(tmp_path / "base", "llama")
    options = lora | {"model": "Plato", "init_params": tmp_path / "base", "max_steps": 12}
    assert "into 8 latent values" in run("train", **options).ok().out
    assert losses("out")[-1][1] < losses("out")[0][1]
    assert not any(name.startswith("transformer.") and "lora" not in name for name in weights("out/latest"))
    found = {}
    for backend in ("paddle", "onnx"):
        bot = knover.load("out/latest", backend=backend, topk=1, max_dec_len=5)
        candidates = sorted(bot.candidates(CHATS[1]), key=lambda item: item.latent_id)
        found[backend] = [item.decode_score for item in candidates]
    assert len(set(found["paddle"])) == 8
    assert found["onnx"] == pytest.approx(found["paddle"], abs=1e-3)
    run("train", **options | {"save_path": "other"}, latent_position="context").refused("Unset both")
    run("train", **options | {"save_path": "other"}, train_on_inputs=True).refused("a row of its own")
