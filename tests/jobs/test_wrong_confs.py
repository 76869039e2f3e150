"""A wrong conf is refused before Paddle loads, with every problem named."""

import pytest

from tests.support import EXAMPLE, TOKENIZER, job_command, plan, run, shell, write, write_architecture, write_conf

KNOWLEDGE = "src\tknowledge\ttgt\nHi\tI cook.\tHello\n"


def test_every_problem_is_named_at_once_and_paddle_is_never_imported(training, tmp_path):
    wrong = {
        "model": "Plato",
        "config_path": write_architecture(tmp_path / "model.json", latent_type_size=None, type_vocab_size=2),
        "train_file": "gone.tsv",
        "valid_file": write(tmp_path / "grounded.tsv", KNOWLEDGE),
        "train_args": "--max_src_len 400 --warmup_step 5",
        "weight_decay": "lots",
        "log_dir": "log",
    }
    outcome = shell(
        *job_command(write_conf(tmp_path / "a.conf", "train", **training | wrong)), PYTHONPROFILEIMPORTTIME="1"
    )
    outcome.refused("gone.tsv", "--warmup_steps?", "latent_type_size", "max_position_embeddings", "weight_decay")
    outcome.refused("would be ignored", "no type embedding")
    assert "knover.planning.plan" in outcome.err
    assert "paddle" not in outcome.err
    assert not training["save_path"].exists()
    assert not (tmp_path / "log").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "PlatoKAG", "task": "DenseEmbedding"}, ["DenseEmbedding only infers"]),
        ({"model": "plato"}, ["Did you mean Plato?"]),
        ({"model": ""}, ["model is required"]),
        ({"task": "NextSentencePrediction"}, ["does task=DialogGeneration"]),
        ({"vocab_path": "no.txt", "config_path": "no.json"}, ["vocab_path", "no.txt", "config_path", "no.json"]),
        ({"spm_model_file": TOKENIZER["vocab_path"]}, ["not a SentencePiece model"]),
        ({"init_params": "nowhere"}, ["init_params", "nowhere"]),
        ({"init_params": EXAMPLE}, ["not a checkpoint"]),
        ({"train_file": EXAMPLE}, ["is a folder"]),
        ({"train_file": EXAMPLE / "train_filelist"}, ["file_format"]),
        ({"file_format": "filelist"}, ["holds data"]),
        ({"file_format": "glob", "train_file": "*.nothing"}, ["no file matches"]),
        ({"valid_file": "train:valid.tsv"}, ["tag train"]),
        ({"batch_size": 0, "use_role": "maybe", "lr": "nan"}, ["batch_size", "use_role", "lr"]),
        ({"max_seq_len": 100}, ["max_seq_len is 100"]),
        ({"eval_metric": "-bow_loss"}, ["no metric 'bow_loss'"]),
        ({"pp_degree": 2}, ["pp_degree"]),
        ({"use_sharding": True, "sharding_degree": 8}, ["sharding_degree=8", "has 1 rank"]),
        ({"warmup_steps": 2, "warmup_ratio": 0.1}, ["Keep one"]),
        ({"start_step": 10}, ["above start_step"]),
        ({"save_path": "train.tsv"}, ["save_path", "is a file"]),
        ({"log_dir": "train.tsv/log"}, ["log_dir", "is a file"]),
        ({"bf16": True, "fp16": True}, ["exclude each other"]),
    ],
    ids=str,
)
def test_a_wrong_training_conf(options, words, training):
    run("train", **training | options).refused(*words)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"hidden_size": None, "vocab_size": None}, ["lacks hidden_size, vocab_size"]),
        ({"num_attention_heads": 3}, ["multiple of num_attention_heads"]),
        ({"hidden_act": "gleu"}, ["Did you mean gelu?"]),
        ({"preprocess_cmd": "x"}, ["preprocess_cmd"]),
        ({"vocab_size": 500}, ["has 1001 ids"]),
        ({"role_type_size": None, "use_role": True}, ["lacks role_type_size"]),
    ],
    ids=str,
)
def test_a_wrong_architecture(keys, words, training):
    write_architecture(training["config_path"], **keys)
    run("train", **training).refused("tiny.json", *words)


def test_broken_json_is_named_with_its_line(training):
    write(training["config_path"], '{\n"hidden_size": 16,\n}')
    run("train", **training).refused("tiny.json, line 3")


def test_wrong_inference_confs(trained):
    options = {"init_params": trained["UnifiedTransformer"], "infer_file": EXAMPLE / "test.tsv"}
    run("infer", **options, ranking_score="nsp_score", output_name="respones").refused(
        "Set nsp_init_params", "Did you mean response?"
    )
    run("infer", **options, nsp_init_params=trained["Plato"]).refused("is not an NSPModel")
    run("infer", **options | {"init_params": trained["Plato"].parent}).refused("Choose one of", trained["Plato"])
    run("infer", **options | {"init_params": ""}).refused("init_params is required")
    run("evaluate", **options).refused("eval_file is required", "infer_file is set")
    run("interact", init_params=trained["NSPModel"]).refused("cannot write replies")
    run("self_chat", init_params=trained["Plato"], in_file="gone.txt", out_file=".").refused("gone.txt", "out_file")


def test_a_missing_checkpoint_is_one_problem():
    outcome = run("interact", init_params="output/best").refused("train the model first")
    assert len(outcome.err.splitlines()) == 1


def test_an_explicit_zero_budget_leaves_knowledge_out_with_a_warning(training, tmp_path):
    options = training | {"train_file": write(tmp_path / "grounded.tsv", KNOWLEDGE)}
    assert "left out" in run("train", **options, max_knowledge_len=0).ok().err


def test_options_without_effect_are_reported(training):
    out = run("train", **training, topk=3, use_mlm=False, shuffle_pool_size=9, num_classes=3, port=80).ok().out
    for line in (
        "topk, port do not apply: not used by train",
        "use_mlm, num_classes do not apply: not used with model=UnifiedTransformer",
        "shuffle_pool_size does not apply: not used with sort_pool_size=65536",
    ):
        assert line in out


def test_the_json_outranks_a_model_flag_and_says_so(training):
    write_architecture(training["config_path"], weight_sharing=False, emb_sise=8)
    assert not plan("train", **training).architecture.weight_sharing
    err = run("train", **training, weight_sharing=True).ok().err
    assert "outranks the option" in err
    assert "Did you mean emb_size?" in err


def test_a_conf_that_is_wrong_anyway_does_not_open_every_file(training, tmp_path):
    for number in range(60):
        write(tmp_path / "parts" / f"{number:02}.tsv", "src\ttgt\na\tb\n" if number < 59 else "src\na\n")
    options = training | {"train_file": "parts/*", "valid_file": "parts/00.tsv", "file_format": "glob"}
    run("train", **options).refused("59.tsv has no tgt")
    assert "59.tsv" not in run("train", **options, lrr=1).refused("--lrr").err
