"""A job that runs on ONNX Runtime does not import Paddle, which takes seconds and hundreds of megabytes."""

import re
import sys

import pytest

from knover.runtime import device
from tests.serving.servers import serving
from tests.support import EXAMPLE, TOKENIZER, flags, output_rows, run, shell, write, write_architecture, write_rows

pytestmark = pytest.mark.slow


def packages_in(log):
    """Those that Python has reported importing."""
    packages = set(re.findall(r"^import time:.*\| +(\w+)", log, re.MULTILINE))
    assert "knover" in packages
    return packages


def python(*arguments, stdin=""):
    outcome = shell(sys.executable, "-X", "importtime", *arguments, stdin=stdin).ok()
    return outcome, packages_in(outcome.err)


def knover(*arguments, stdin="", **options):
    return python("-m", "knover", *arguments, *flags(**options), stdin=stdin)


@pytest.fixture(autouse=True)
def _with_the_cpu_build_and_an_empty_cache(tmp_path, monkeypatch):
    if sys.modules["paddle"].device.is_compiled_with_cuda():
        pytest.skip("Paddle's GPU build is always loaded")
    monkeypatch.setenv("KNOVER_CACHE", str(tmp_path / "cache"))


def test_a_chat_with_a_reranker_and_documents(trained):
    options = {"nsp_init_params": trained["NSPModel"], "ranking_score": "nsp_score", "max_dec_len": 5}
    options |= {"documents": EXAMPLE / "faq.csv", "embedding_model": trained["NSPModel"], "max_knowledge_len": 64}
    options |= {"max_src_len": 64, "max_tgt_len": 16, "max_seq_len": 200}
    first, packages = knover("chat", trained["Plato"], stdin="hello\n", **options)
    assert "Converting" in first.err and "onnxruntime" in packages and "paddle" not in packages
    second, packages = knover("chat", trained["Plato"], stdin="hello\n", **options)
    assert second.out == first.out and not packages & {"paddle", "onnx", "sacrebleu"}


@pytest.mark.parametrize("model", ["UnifiedTransformer", "NSPModel"])
def test_inference(model, trained, tmp_path):
    _, packages = knover("infer", init_params=trained[model], infer_file=write_rows(tmp_path / "rows.tsv", 3))
    assert len(output_rows("output")) == 3 and "paddle" not in packages


def test_the_server(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    with serving(tmp_path, init_params=trained["UnifiedTransformer"], embedding_model=trained["NSPModel"]) as server:
        request = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 4, "logprobs": True}
        assert server.post(json=request).status_code == 200
        assert server.post("/v1/embeddings", json={"input": "hi"}).status_code == 200
    assert "paddle" not in packages_in(server.log.read_text())


def test_self_chat_with_an_export(trained):
    run("save_inference_model", init_params=trained["UnifiedTransformer"], quantization="int8").ok()
    outcome, packages = knover("self_chat", init_params="output/inference_model", num_episode=1, num_turn=2)
    assert outcome.out and "paddle" not in packages


def test_python_and_a_later_model_on_paddle(trained, tmp_path):
    intents = {"train_file": EXAMPLE / "intents_train.csv", "config_path": write_architecture(tmp_path / "tiny.json")}
    intents["field_names"] = "src=text,label=intent"
    run("train", model="Classifier", **TOKENIZER, **intents, max_steps=1, do_eval=False, save_path="intents").ok()
    program = f"""
import signal, sys, knover
bot = knover.load("{trained["UnifiedTransformer"]}", embedding_model="{trained["NSPModel"]}", topk=1)
reply, score = bot.reply("hi"), bot.score("hi", "hello")
assert bot.embed("hi").shape == (16,)
assert knover.load("intents/latest").classify("hi").probabilities
assert "paddle" not in sys.modules

handler = signal.getsignal(signal.SIGTERM)
twin = knover.load("{trained["UnifiedTransformer"]}", backend="paddle", topk=1)
assert twin.reply("hi") == reply and abs(twin.score("hi", "hello") - score) < 1e-3
assert signal.getsignal(signal.SIGTERM) == handler
"""
    outcome, _ = python("-c", program)
    assert "ccache" not in outcome.err


def test_paddle_is_loaded_when_the_conversion_fails(trained, tmp_path):
    write(tmp_path / "cache", "a file")
    rows = write_rows(tmp_path / "rows.tsv", 2)
    outcome, _ = knover("infer", init_params=trained["UnifiedTransformer"], infer_file=rows)
    assert "Back end: Paddle." in outcome.out and outcome.out.count("Device: cpu") == 1


@pytest.mark.parametrize(
    ("cuda", "hip", "is_cpu_build"), [("'False'", "None", True), ("'12.6'", "None", False), ("'False'", "'6.1'", False)]
)
def test_the_build_is_told_from_its_version_file(cuda, hip, is_cpu_build):
    assert device.names_no_gpu(f"rc = '0'\ncuda_version     = {cuda}\nhip_version      = {hip}\n") == is_cpu_build
    assert not device.names_no_gpu("")
