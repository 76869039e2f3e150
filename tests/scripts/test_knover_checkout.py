"""Confs that lie in a checkout of the original Knover, whose own scripts and code cannot run on Paddle 3."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import (
    JOB_SH,
    ROOT,
    TOKENIZER,
    environment,
    job_sh,
    losses,
    output_rows,
    run,
    run_conf,
    shell,
    write,
    write_architecture,
    write_conf,
    write_rows,
)

SHARED_PATHS = {
    "vocab_path": "./package/dialog_en/vocab.txt",
    "spm_model_file": "./package/dialog_en/spm.model",
    "config_path": "./package/dialog_en/24L.json",
    "train_file": "./data/example/train_filelist",
    "valid_file": "./data/example/train_filelist",
    "file_format": "filelist",
}
SHORT = {"lr": 0.001, "in_tokens": False, "batch_size": 4, "num_epochs": 1, "log_steps": 1}


@pytest.fixture
def checkout(tmp_path):
    """It has other files under our names: a tokenizer of 8,001 ids, a tiny JSON, and 8 rows of data."""
    root = tmp_path / "my Knover"
    for name in ("knover/__init__.py", "knover/scripts/train.py"):
        write(root / name, "import paddle.fluid\n")
    for name in ("single_gpu/train", "distributed/train", "local/job", "local/save_nsp_model"):
        write(root / "scripts" / f"{name}.sh", "#!/bin/bash\necho the old script\nexit 9\n").chmod(0o755)
    write(root / SHARED_PATHS["vocab_path"], TOKENIZER["vocab_path"].read_text() + "[LAST]\t8000\n")
    shutil.copy(TOKENIZER["spm_model_file"], root / SHARED_PATHS["spm_model_file"])
    write_architecture(root / SHARED_PATHS["config_path"], vocab_size=8001)
    write_rows(root / "data/example/train.tsv", 8)
    write(root / SHARED_PATHS["train_file"], "./data/example/train.tsv\n")
    return root


def stage_conf(checkout, model="UnifiedTransformer", **more):
    path = checkout / "projects" / "PLATO-2" / f"{model}.conf"
    return write_conf(path, "train", "distributed", model=model, **SHARED_PATHS, **SHORT, **more)


def used_knovers_files(save_path):
    return len(losses(save_path)) == 2 and "[LAST]" in (save_path / "latest" / "vocab.txt").read_text()


def test_our_scripts_run_for_knovers_names(checkout):
    conf = stage_conf(checkout).relative_to(checkout)
    outcome = job_sh(conf, cwd=checkout).ok()
    assert "is Knover's, so" in outcome.err and "warning" not in outcome.err
    assert used_knovers_files(checkout / "output")


def test_the_projects_pipelines_reach_our_job_sh_through_a_link(checkout):
    link = checkout / "scripts" / "local" / "job.sh"
    link.unlink()
    link.symlink_to(JOB_SH)
    outcome = shell("./scripts/local/job.sh", stage_conf(checkout), cwd=checkout, KNOVER_PYTHON="echo").ok()
    assert outcome.out.strip() == str(ROOT / "knover" / "scripts" / "train.py")


def test_a_script_that_is_not_knovers_or_that_we_lack_runs_itself(checkout):
    assert job_sh(stage_conf(checkout), cwd=checkout, job_script="./scripts/local/save_nsp_model.sh").status == 9
    shutil.rmtree(checkout / "knover")
    assert job_sh(stage_conf(checkout), cwd=checkout).status == 9


@pytest.mark.parametrize("folder", [ROOT, None], ids=["from our root", "from elsewhere"])
def test_knovers_conf_gets_knovers_files(folder, checkout, tmp_path):
    outcome = run_conf(stage_conf(checkout), cwd=folder, save_path=tmp_path / "out").ok()
    assert f"come from {checkout}" in outcome.out
    assert used_knovers_files(tmp_path / "out")


def test_a_conf_that_was_copied_out_is_warned_of_our_tokenizer(checkout, tmp_path):
    conf = shutil.copy(stage_conf(checkout), tmp_path)
    options = {"config_path": checkout / SHARED_PATHS["config_path"], "dry_run": True}
    assert "1,001 tokens, so it is not Knover's" in run_conf(conf, cwd=ROOT, **options).ok().err
    assert "warning" not in run_conf(conf, cwd=ROOT, **options, vocab_path=SHARED_PATHS["vocab_path"]).ok().err
    assert "Knover's" not in run_conf("package/dialog_en/24L_train.conf", cwd=ROOT, **options).ok().err


def test_the_error_for_stages_that_share_a_save_path_has_the_command_that_works(checkout):
    shared = {"save_path": "./output", "log_dir": "./log"}
    run_conf(stage_conf(checkout, **shared), cwd=checkout).ok()
    first_stage = (checkout / "output" / "best" / "checkpoint.json").read_bytes()
    for model in ("Plato", "NSPModel"):
        conf = stage_conf(checkout, model, init_params="/path/to/model", **shared)
        outcome = run_conf(conf, cwd=checkout, init_params="./output/best").refused("new stage")
        assert "resume_training" not in outcome.err and "overwrite_save_path" not in outcome.err
        script, conf, *overrides = shlex.split(outcome.err.split("Run: ")[1])
        assert Path(script) == JOB_SH
        run_conf(conf, cwd=checkout, **dict(word.split("=") for word in overrides)).ok()
        assert (checkout / f"output_{model}" / "log" / "workerlog.0").exists()
    assert (checkout / "output" / "best" / "checkpoint.json").read_bytes() == first_stage
    assert "swordfish" not in run_conf(conf, cwd=checkout, HF_TOKEN="swordfish", init_params="").refused("Run: ").err


@pytest.mark.parametrize("model", ["UnifiedTransformer", "NSPModel"])
@pytest.mark.parametrize(
    ("content", "data_format"), [("src\ttgt\n", "raw"), ("src\ttgt", "tokenized"), ("", "numerical")]
)
def test_an_inference_file_without_rows_gives_an_empty_output(model, content, data_format, trained, tmp_path):
    write(tmp_path / "output" / "inference_output.txt", "from an earlier job\n")
    options = {"init_params": trained[model], "data_format": data_format}
    assert "has no rows" in run("infer", **options, infer_file=write(tmp_path / "a.tsv", content)).ok().err
    assert output_rows("output") == []
    run("evaluate", **options, eval_file="a.tsv").refused("has no rows")


def test_an_inference_file_without_even_a_header_is_refused(trained, tmp_path):
    run("infer", init_params=trained["NSPModel"], infer_file=write(tmp_path / "a.tsv", "")).refused("is empty")
    run("infer", init_params=trained["NSPModel"], infer_file=write(tmp_path / "a.tsv", "src\n")).refused("no tgt")


@pytest.mark.parametrize("words", [["--help"], ["convert_data", "--help"]])
def test_a_reader_that_has_gone_ends_the_command_quietly(words):
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-m", "knover", *words], **pipes, cwd=ROOT, env=environment()) as command:
        command.stdout.close()
        assert (command.stderr.read(), command.wait()) == (b"", 141)
