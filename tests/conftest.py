import os
import shutil

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from knover.runtime import device
from tests.support import EXAMPLE, MODELS, TOKENIZER, run, short_training, write_architecture

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")
# Hypothesis also draws literals from the modules that are loaded, which depend on the tests that ran before.
providers._get_local_constants = providers.Constants

# Tests run side by side, so each takes one core.
os.environ["OMP_NUM_THREADS"] = "1"
# Or each process that a test starts would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
device.start()


@pytest.fixture(autouse=True, scope="session")
def _with_a_scratch_cache(tmp_path_factory):
    os.environ["KNOVER_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["onnx", "paddle"])
def backend(request):
    return request.param


@pytest.fixture
def training(tmp_path):
    """The options of a short training run on a tiny model."""
    return short_training(tmp_path) | {"save_path": tmp_path / "out"}


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A briefly trained checkpoint of each model. Tests must not change them."""
    folder = tmp_path_factory.mktemp("trained")
    for model in MODELS:
        run(
            "train",
            model=model,
            **TOKENIZER,
            config_path=write_architecture(folder / "tiny.json"),
            train_file=EXAMPLE / "train.tsv",
            valid_file=EXAMPLE / "valid.tsv",
            lr=0.02,
            max_steps=40,
            save_path=folder / model,
        ).ok()
    return {model: folder / model / "latest" for model in MODELS}


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: while Playwright runs, no other test can start an event loop."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as running:
        yield running


@pytest.fixture
def page(browser):
    """A tab with a storage of its own. An error in a script, or a breach of the security policy, fails the test."""
    faults = []
    with browser.new_context() as context:
        context.set_default_timeout(120_000)
        context.on("weberror", lambda error: faults.append(error.error.stack))
        context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield context.new_page()
    assert not faults


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """Options with which a reply goes on until it is stopped."""
    folder = tmp_path_factory.mktemp("endless")
    shape = write_architecture(folder / "a.json", position_type="rotary", max_position_embeddings=10**7)
    files = {"train_file": EXAMPLE / "test.tsv", "config_path": shape, "save_path": folder}
    run("train", model="UnifiedTransformer", **TOKENIZER, **files, do_eval=False, max_steps=1).ok()
    return {"init_params": folder / "latest", "min_dec_len": 10**6, "max_dec_len": 10**6 + 1, "topk": 900}
