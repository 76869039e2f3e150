import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import paddle
import pytest

from knover.checkpoint.knover_folder import knover_name
from knover.checkpoint.variable_file import VariableFile
from tests.models.plain_numpy import write_variable
from tests.support import (
    EXAMPLE,
    REFERENCE,
    TOKENIZER,
    evaluation,
    job_sh,
    losses,
    needs_reference,
    output_rows,
    plan,
    run,
    weights,
    write,
    write_architecture,
    write_conf,
)

FORMAT_1 = Path(__file__).parent / "format_1"


def as_knover_saves(checkpoint, folder):
    folder.mkdir()
    for name, array in weights(checkpoint).items():
        write_variable(folder / knover_name(name), array)
    for key, array in weights(checkpoint, "training.safetensors").items():
        slot, name = key.split("/")
        write_variable(folder / f"{knover_name(name)}_{slot}_0", array)
    return folder


@pytest.fixture
def from_knover(trained, training, tmp_path):
    return training | {"model": "Plato", "init_params": as_knover_saves(trained["Plato"], tmp_path / "params")}


def test_a_checkpoint_alone_is_enough_wherever_it_is(training, tmp_path):
    for name in TOKENIZER:
        training[name] = shutil.copy(training[name], tmp_path)
    recorded = {
        "use_role": True,
        "position_style": "relative",
        "max_tgt_len": 20,
        "do_lower_case": True,
        "weight_sharing": False,
    }
    run("train", **training, **recorded, specials_path=write(tmp_path / "specials.txt", "[MASK]")).ok()
    expected = losses("out", "valid")[-1][1]
    shutil.move("out/latest", "moved")
    for path in ("vocab.txt", "spm.model", "specials.txt", "tiny.json", "moved/training.safetensors"):
        os.remove(path)
    run("evaluate", init_params="moved", eval_file="valid.tsv").ok()
    assert evaluation("output")["loss"] == pytest.approx(expected, rel=1e-5)
    job = plan("interact", init_params="moved", max_tgt_len=30)
    assert (job.tokenizer.pieces("[MASK]"), job.options.records.max_tgt_len) == (["▁", "[", "m", "as", "k", "]"], 30)


def test_format_1_keeps_loading_and_resuming(tmp_path):
    """The folder and these figures come from the release that introduced the format. Never regenerate them."""
    run("evaluate", init_params=FORMAT_1 / "checkpoint", eval_file=FORMAT_1 / "rows.tsv").ok()
    assert evaluation("output")["loss"] == pytest.approx(6.142150, rel=1e-5)
    options = {
        "train_file": FORMAT_1 / "rows.tsv",
        "valid_file": FORMAT_1 / "rows.tsv",
        "log_steps": 1,
        "save_path": "out",
    }
    run(
        "train",
        init_checkpoint=FORMAT_1 / "checkpoint",
        **options,
        lr=0.05,
        batch_size=2,
        warmup_steps=2,
        ema_decay=0.5,
        max_steps=7,
    ).ok()
    np.testing.assert_allclose(losses("out"), [(5, 5.801725), (6, 6.092105), (7, 5.537845)], rtol=1e-4)


@pytest.mark.parametrize(
    ("removed", "keys", "words"),
    [
        ("encoder_layer_1_ffn_fc_0.b_0", {}, ["lacks encoder_layer_1_ffn_fc_0.b_0"]),
        ("bow_trans_fc.w_0", {}, ["lacks bow_trans_fc.w_0"]),
        (None, {"num_hidden_layers": 3}, ["lacks encoder_layer_2_"]),
        (None, {"num_hidden_layers": 1}, ["has encoder_layer_1_", "no place"]),
        (None, {"inner_hidden_size": 8}, ["encoder_layer_0_ffn_fc_0.w_0 is [16, 64], not [16, 8]"]),
        (None, {"max_position_embeddings": 512}, ["max_position_embeddings 300, not 512"]),
    ],
)
def test_weights_that_do_not_fit_are_named(removed, keys, words, from_knover):
    write_architecture(from_knover["config_path"], **keys)
    if removed:
        (from_knover["init_params"] / removed).unlink()
    run("train", **from_knover).refused(*words)


def test_a_head_starts_fresh_only_in_training(trained, training):
    options = {"init_params": trained["UnifiedTransformer"], "model": "NSPModel"}
    run("infer", **options, infer_file=EXAMPLE / "test.tsv").refused("lacks nsp_head.pooler.weight")
    assert "starting fresh: nsp_head" in run("train", **training | options | {"lr": 0}).ok().out
    before, after = weights(trained["UnifiedTransformer"]), weights("out/latest")
    assert all((after[name] == before[name]).all() for name in before)


def test_a_json_that_changes_the_computation_is_refused(trained, training):
    write_architecture(training["config_path"], num_attention_heads=4)
    run("train", **training, init_params=trained["Plato"]).refused("num_attention_heads 2, not 4")


def test_another_vocabulary_of_the_same_size_is_refused(trained, training, tmp_path):
    pieces = [line.split("\t")[0] for line in TOKENIZER["vocab_path"].read_text().splitlines()[:1001]]
    pieces[50], pieces[60] = pieces[60], pieces[50]
    options = training | {
        "vocab_path": write(tmp_path / "vocab.txt", "\n".join(pieces)),
        "init_params": trained["Plato"],
    }
    run("train", **options).refused("is not the one", "Unset vocab_path")


@needs_reference
def test_knovers_weights_refuse_our_tokenizer():
    options = {
        "model": "Plato",
        "config_path": REFERENCE / "plato" / "config.json",
        "init_params": REFERENCE / "plato" / "params",
    }
    run("interact", **options, **TOKENIZER).refused("has 1001 ids", "have 8001", "came with these weights")
    mixed = TOKENIZER | {"spm_model_file": REFERENCE / "tokenizer" / "spm.model"}
    run("interact", **options, **mixed).refused("same tokenizer")


@pytest.mark.parametrize(
    "content", [lambda data: data[:-4], lambda data: b"", lambda data: b"<html>Not found</html>" * 9]
)
def test_a_damaged_variable_file_is_named(content, from_knover):
    path = from_knover["init_params"] / "pos_embedding"
    path.write_bytes(content(path.read_bytes()))
    run("train", **from_knover).refused("pos_embedding", "Copy it again")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_we_read_what_paddle_writes(dtype, tmp_path):
    values = np.arange(600, dtype=np.float32).reshape(3, 200) % 64 / 8
    tensor = paddle.to_tensor(values).astype(dtype)
    paddle.base.core.save_dense_tensor(tensor.value().get_tensor(), str(tmp_path / "w"))
    np.testing.assert_array_equal(VariableFile.open(tmp_path / "w").read(), values)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.mark.parametrize("protocol", [2, 4])
def test_knovers_optimiser_state_is_used_and_its_pickle_is_not_run(protocol, from_knover, trained):
    folder = from_knover.pop("init_params")
    write(folder / "__lr_scheduler__", pickle.dumps({"trap": Trap(), "last_epoch": 40, "last_lr": 0.1}, protocol))
    options = from_knover | {"max_steps": 43, "start_step": 7, "train_file": EXAMPLE / "test.tsv"}
    run("train", **options, init_checkpoint=folder).ok()
    run("train", **options | {"save_path": "ours"}, init_checkpoint=trained["Plato"]).ok()
    assert [step for step, _ in losses("out")] == [41, 42, 43]
    assert not os.path.exists("executed")
    assert losses("out") == losses("ours")


def test_a_platos_weights_under_another_model_get_a_warning(from_knover):
    options = {name: from_knover[name] for name in ("init_params", "config_path", *TOKENIZER)}
    outcome = run("evaluate", **options, model="UnifiedTransformer", eval_file="valid.tsv")
    assert "Set model=Plato" in outcome.ok().err


def test_every_way_to_say_how_knovers_reranker_attends(from_knover, trained, tmp_path):
    options = {name: from_knover[name] for name in ("model", "init_params", "config_path", *TOKENIZER)}
    options |= {"nsp_init_params": as_knover_saves(trained["NSPModel"], tmp_path / "nsp"), "ranking_score": "nsp_score"}
    options |= {"infer_file": write(tmp_path / "a.tsv", "src\nHi!\n"), "output_name": "score"}
    own_json = write_architecture(tmp_path / "nsp.json", attention_style="unidirectional")

    def score(**more):
        run("infer", **options, **more).ok()
        return output_rows("output")

    expected = score(attention_style="unidirectional")
    assert score(nsp_config_path=own_json) == expected != score()
    job_sh(write_conf(tmp_path / "a.conf", "infer", **options, save_args="--attention_style unidirectional")).ok()
    assert output_rows("output") == expected
