"""The installed package, outside the checkout. It borrows our requirements; .ci/check_wheel installs them afresh."""

import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.serving.servers import messages, started
from tests.support import EXAMPLE, ROOT, shell, write

pytestmark = pytest.mark.slow

ALONE = {"KNOVER_PYTHON": "", "KNOVER_ROOT": "", "PYTHONPATH": ""}
SHORT = ("max_steps=2", "warmup_steps=1", "max_dec_len=3", "num_turn=1")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    source = tmp_path_factory.mktemp("package") / "source"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "output", "build", "dist", "__pycache__", "*.egg-info")
    )
    write(source / "data" / "private.tsv", "src\n")
    for words in (
        ["init", "-q"],
        ["add", "."],
        ["-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "-qm", "a"],
    ):
        subprocess.run(["git", "-C", source, *words], check=True)
    shell(sys.executable, "-m", "build", "--no-isolation", source).ok()
    return {
        "wheel": next(source.glob("dist/*.whl")),
        "sdist": next(source.glob("dist/*.tar.gz")),
        "git": f"git+file://{source}",
    }


def install(source, venv):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    write(next(venv.glob("lib/*/site-packages")) / "borrowed.pth", sysconfig.get_path("purelib"))
    shell(venv / "bin" / "python", "-m", "pip", "install", "--no-deps", "--no-build-isolation", source, **ALONE).ok()
    return venv / "bin" / "knover"


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_install_fine_tunes_chats_and_serves_with_documents(sources, kind, tmp_path):
    knover = install(sources[kind], tmp_path / "venv")
    shell(knover, "job", "package/demo/train.conf", *SHORT, **ALONE).ok()
    data = ("train_file=data/example/shop_chats.csv", "do_eval=false", "batch_size=4", "max_steps=2")
    shell(knover, "train", "init_params=output/demo/generator/latest", "lora_rank=2", *data, **ALONE).ok()

    manual = shutil.copy(EXAMPLE / "shop_manual.md", tmp_path)
    tuned = ("output/latest", f"documents={manual}", "embedding_model=none", "max_dec_len=3")
    question = "What is the price of the Pico Scale?"
    assert "Pico Scale > Price" in shell(knover, "chat", *tuned, stdin=f"{question}\n", **ALONE).ok().out
    with started([knover, "serve", *tuned, "port=0"], tmp_path, **ALONE) as server:
        assert server.post(json={"messages": messages(question)}).json()["sources"][0]["text"] == "It costs 17 euros."


def test_the_wheel(sources, tmp_path):
    knover, work = install(sources["wheel"], tmp_path / "my venv"), tmp_path / "my work"
    (page,) = (tmp_path / "my venv").glob("lib/*/site-packages/knover/serving/page/static")
    assert {path.name for path in page.iterdir()} == {path.name for path in ROOT.glob("knover/serving/page/static/*")}
    assert "build_tokenizer" in shell(knover, "--help", **ALONE).ok().out
    shell(knover, "chta", **ALONE).refused("Did you mean chat?")
    for _ in range(2):
        shell(knover, "init", work, **ALONE).ok()

    for folder in ("package", "data", "docs", "scripts/local"):
        assert {path.relative_to(work) for path in (work / folder).rglob("*")} == {
            path.relative_to(ROOT) for path in (ROOT / folder).rglob("*")
        }

    def inside(*command, stdin=""):
        return shell(*command, cwd=work, stdin=stdin, **ALONE).ok().out

    assert '"Hi!"' in inside("./scripts/local/job.sh", "package/demo/quickstart.conf", *SHORT)
    assert not (work / ".venv").exists()
    shell(knover, "chat", "package/demo/train.conf", cwd=work, **ALONE).refused("knover job")
    shell(knover, "chat", "init_checkpoint=./nowhere", cwd=work, **ALONE).refused("init_checkpoint", "nowhere")
    assert "[Bot]: " in inside(
        knover, "chat", "output/demo/generator/latest", "max_dec_len=3", "--topk", "1", stdin="Hi!\n"
    )
    inside("./knover/tools/pre_tokenize.sh", "--input_file", "data/example/test.tsv", "--output_file", "a.tsv")
    inside(knover, "report", "runs=output/demo/generator")
    inside(knover, "convert-data", "--input_file", "data/example/test.tsv", "output_file=a.jsonl")
    assert all((work / name).exists() for name in ("a.tsv", "report.html", "a.jsonl", "docs/usage.md"))

    write(work / "package" / "demo" / "small.json", "{}")
    shell(work / "scripts/local/job.sh", "package/demo/train.conf", **ALONE).refused(work / "package/demo/small.json")
    shell(knover, "init", work, **ALONE).refused("small.json", "would be lost")
