"""knover doctor passes here, and notices kernels and jobs that are broken on purpose."""

import os
import re
from pathlib import Path

import pytest

from knover.commands.doctor import jobs, kernels, layouts
from knover.models import narrow_products
from knover.runtime import attention_cpu, cpu_kernels
from knover.runtime.precision import Abilities
from knover.training.optimizer import Optimizer
from tests.support import run


def results(out):
    return dict(re.findall(r"^\| (.*?) \| (ok|skipped|\*\*FAILED\*\*) \| .+ \|$", out, re.MULTILINE))


def failures(out):
    return {name for name, result in results(out).items() if "FAILED" in result}


@pytest.mark.slow
def test_everything_passes_and_nothing_is_left_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("KNOVER_CACHE", str(tmp_path))
    out = run("doctor", check_layouts=False).ok().out
    found = results(out)
    assert {found[f"float32: {job}"] for job in ("train", "resume", "decode", "decode on a 4-bit base")} == {"ok"}
    assert found["bfloat16: jobs"] == "skipped" and not failures(out)
    assert not os.listdir() and str(Path.home()) not in out


def test_wrong_and_missing_kernels_are_named(monkeypatch):
    def off_by_a_little(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: original(*given) * 1.1)

    monkeypatch.setattr(jobs, "job_checks", lambda _: [])
    monkeypatch.setattr(kernels, "_cross_entropy_error", lambda _: float("nan"))
    monkeypatch.setattr(kernels, "device_abilities", lambda: Abilities(bfloat16=True, tf32=True))
    off_by_a_little(cpu_kernels, "column_sums")  # a gradient only
    off_by_a_little(narrow_products.HalfMatrix, "widen")
    off_by_a_little(attention_cpu.CpuKernel, "__call__")
    outcome = run("doctor", check_layouts=False).refused("checks failed")
    wrong = ("linear layer, norms and rotary positions", "attention in blocks", "products with 16-bit weights")
    assert {name for name in failures(outcome.out) if name.startswith("float32")} == {
        f"float32: {name}" for name in (*wrong, "cross-entropy in chunks")
    }
    assert {"bfloat16: fused attention", "tf32 takes effect"} < failures(outcome.out)  # a CPU has neither


@pytest.mark.slow
def test_a_resume_that_loses_the_optimiser_is_noticed(monkeypatch):
    monkeypatch.setattr(kernels, "kernel_checks", list)
    monkeypatch.setattr(Optimizer, "restore", lambda *_: None)
    assert failures(run("doctor", check_layouts=False).refused("1 check failed").out) == {"float32: resume"}


@pytest.mark.slow
def test_a_layout_that_learns_otherwise_or_fails_is_named(monkeypatch):
    """The layouts themselves are the subject of tests/distributed."""
    pipeline = next(layout for layout in layouts.LAYOUTS if layout.name == "pipeline")
    other_seed = layouts.Layout("other", {"random_seed": 5}, ranks=1)
    refused = layouts.Layout("refused", {"mp_degree": 3})
    monkeypatch.setattr(layouts, "LAYOUTS", [pipeline, other_seed, refused])
    monkeypatch.setattr(kernels, "kernel_checks", list)
    monkeypatch.setattr(jobs, "job_checks", lambda _: [])
    out = run("doctor").refused("2 checks failed").out
    assert results(out)["2 ranks: pipeline"] == "ok"
    assert "| 1 rank: other | **FAILED** | losses and gradients: error" in out
    assert re.search(r"refused \| \*\*FAILED\*\* \| status 2: .*mp_degree=3", out)
