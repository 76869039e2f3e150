"""Choosing a back end, the cache of conversions, int8 and the export."""

import json
import os
import re
import shutil
import sys

import numpy as np
import onnx
import pytest

from knover.backends import conversions
from tests.support import (
    EXAMPLE,
    ROOT,
    job_sh,
    output_rows,
    run,
    shell,
    write,
    write_conf,
    write_rows,
)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KNOVER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "onnx"


@pytest.fixture
def options(trained, tmp_path):
    rows = write_rows(tmp_path / "rows.tsv", 6)
    return {"init_params": trained["UnifiedTransformer"], "infer_file": rows, "topk": 1, "max_dec_len": 12}


class Close(float):
    def __eq__(self, other):
        return abs(self - other) < 1e-4


def replies(**options):
    run("infer", **options, output_name="response,score").ok()
    return [(reply, Close(score)) for reply, score in output_rows("output")]


def test_the_job_says_what_it_chose_and_converts_once(options, cache):
    before = sorted(options["init_params"].iterdir())
    first, second = run("infer", **options).ok().out, run("infer", **options).ok().out
    assert "Back end: ONNX Runtime on the CPU, float32." in second
    assert ("Converting" in first, "Converting" in second) == (True, False)
    assert sorted(options["init_params"].iterdir()) == before
    assert len(list(cache.iterdir())) == 1
    assert "Back end: Paddle." in run("infer", **options, do_generation=False).ok().out


def test_new_weights_at_the_same_path_are_converted_again(training, options):
    options["init_params"] = training["save_path"] / "latest"
    for steps in (2, 9):
        run("train", **training | {"max_steps": steps}, overwrite_save_path=True).ok()
        assert replies(**options) == replies(**options, backend="paddle")


@pytest.mark.parametrize("file", ["model.onnx", "model.onnx.data"])
def test_a_damaged_conversion_is_replaced(file, options, cache):
    expected = replies(**options)
    (path,) = cache.glob(f"*/{file}")
    path.write_bytes(path.read_bytes()[:3000])
    assert "converted again" in run("infer", **options).ok().err
    assert replies(**options) == expected


def test_zeros_in_the_weights_are_noticed_even_if_the_time_is_set_back(options, cache):
    expected = replies(**options)
    (path,) = cache.glob("*/model.onnx.data")
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(4096))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "converted again" in run("infer", **options).ok().err
    assert replies(**options) == expected


def test_a_conversion_is_read_for_its_checksum_only_after_it_was_touched(options, cache, monkeypatch):
    run("infer", **options).ok()
    checked, digest_of = [], conversions.digest_of
    monkeypatch.setattr(conversions, "digest_of", lambda paths: checked.extend(paths) or digest_of(paths))
    run("infer", **options).ok()
    assert not checked
    (path,) = cache.glob("*/model.onnx.data")
    path.touch()
    for _ in range(2):
        assert "Converting" not in run("infer", **options).ok().out
    assert checked == [path]


def test_without_a_place_for_the_conversion(options, tmp_path):
    write(tmp_path / "cache", "a file")
    outcome = run("infer", **options).ok()
    assert ("KNOVER_CACHE" in outcome.err, "Back end: Paddle." in outcome.out) == (True, True)
    run("infer", **options, quantization="int8").refused("KNOVER_CACHE")


def test_the_conversion_that_was_used_longest_ago_makes_room(cache, monkeypatch):
    monkeypatch.setattr(conversions, "MAX_BYTES", 25_000)
    for key in "abac":
        conversions.load_converted(key, lambda folder, key=key: write(folder / key, "x" * 10_000), str)
    assert sorted(path.name for path in cache.glob("*/?")) == ["a", "c"]


def test_int8_is_close_and_does_not_depend_on_the_batch(trained):
    found = []
    for options in ({}, {"quantization": "int8"}, {"quantization": "int8", "batch_size": 1}):
        scoring = {"infer_file": EXAMPLE / "valid.tsv", "do_generation": False}
        run("infer", init_params=trained["UnifiedTransformer"], **scoring, **options).ok()
        found.append(np.array(output_rows("output"), float))
    assert 1e-4 < np.abs(found[1] / found[0] - 1).max() < 0.005
    np.testing.assert_allclose(found[2], found[1], rtol=1e-4)


def test_what_a_back_end_cannot_do_is_refused(options, trained):
    run("infer", **options, quantization="int8", backend="paddle").refused("Unset backend=paddle")
    run("evaluate", init_params=trained["Plato"], eval_file=options["infer_file"], quantization="int8").refused(
        "cannot evaluate with Plato"
    )


@pytest.mark.parametrize(
    ("model", "quantization"), [("UnifiedTransformer", "none"), ("Plato", "int8"), ("UnifiedTransformer", "int4")]
)
def test_an_export_gives_the_same_replies_in_a_new_process(model, quantization, options, trained, tmp_path):
    source = shutil.copytree(trained[model], tmp_path / "source")
    ranking = {"nsp_init_params": trained["NSPModel"], "ranking_score": "nsp_score"}
    expected = replies(**options | {"init_params": source}, **ranking, quantization=quantization)
    conf = write_conf(
        tmp_path / "a.conf", "infer", **options | {"init_params": source}, save_args=f"--quantization {quantization}"
    )
    shell(ROOT / "scripts/local/save_inference_model.sh", conf, "inference_model_path=my export").ok()
    run(
        "save_inference_model", init_params=trained["NSPModel"], inference_model_path="nsp", quantization=quantization
    ).ok()
    shutil.rmtree(source)
    job_sh(conf, init_params="my export", **ranking | {"nsp_init_params": "nsp"}, output_name="response,score").ok()
    assert [(reply, Close(score)) for reply, score in output_rows("output")] == expected


def test_an_export_is_sealed_and_is_no_checkpoint(options, training, tmp_path):
    export = {"init_params": options["init_params"], "inference_model_path": "export"}
    run("save_inference_model", **export).ok()
    run("save_inference_model", **export).refused("export is not empty")
    options["init_params"] = "export"
    run("train", **training, init_params="export").refused("is an ONNX export")
    run("infer", **options, backend="paddle").refused("is an ONNX export")
    run("infer", **options, quantization="int8").refused("was exported with quantization=none")
    weights = tmp_path / "export" / "model.onnx.data"
    weights.write_bytes(weights.read_bytes()[::-1])
    run("infer", **options).refused("model.onnx.data does not match its checksum")


def test_export_format_1_keeps_running():
    """The folder comes from the release that introduced the format. Never regenerate it."""
    source = ROOT / "tests" / "checkpoint" / "format_1"
    options = {"infer_file": source / "rows.tsv", "max_dec_len": 8}
    expected = replies(init_params=source / "checkpoint", **options, backend="paddle")
    assert replies(init_params=ROOT / "tests" / "backends" / "export_format_1", **options) == expected


def test_the_manuals_program_needs_only_onnx_runtime(options, tmp_path):
    run("save_inference_model", init_params=options["init_params"]).ok()
    onnx.checker.check_model(tmp_path / "output/inference_model/model.onnx", full_check=True)
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "onnx.md").read_text(), re.DOTALL)
    printed = shell(sys.executable, "-c", program).ok().out
    rows = write(tmp_path / "ids.txt", "1 50 60 2 1;0 0 0 0 1;0 1 2 3 4\n")
    run(
        "infer", **options | {"infer_file": rows}, data_format="numerical", min_dec_len=0, output_name="candidates"
    ).ok()
    assert json.loads(printed) == json.loads(output_rows("output")[0][0])[0]["response_token_ids"]
