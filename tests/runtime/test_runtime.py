"""The choices that depend on hardware, as pure functions. Nothing here has run on a GPU."""

import sys

import paddle
import pytest

from knover.common.errors import UserError
from knover.config.job_options import PrecisionOptions
from knover.runtime import precision
from knover.runtime.device import choose_device, cores_within_quota, mkl_cpu_type
from knover.runtime.precision import Abilities, gpu_flags, resolve_precision
from tests.support import ROOT, losses, run, shell

CPU, VOLTA, AMPERE = Abilities(), Abilities(float16=True), Abilities(True, True, True)


def test_the_device():
    assert choose_device(True, 1, True) == ("gpu:0", None)
    assert "scripts/distributed" in choose_device(True, 4, True)[1]
    assert choose_device(True, 0, True) == choose_device(False, 0, False) == ("cpu", None)
    assert "paddlepaddle-gpu" in choose_device(False, 0, True)[1]


def test_mkl_is_told_its_kernels_only_on_amd():
    avx512 = "avx avx2 avx512f avx512cd avx512dq avx512bw avx512vl"
    assert mkl_cpu_type(f"vendor_id : AuthenticAMD\nflags : {avx512}") == "7"
    assert mkl_cpu_type("vendor_id : AuthenticAMD\nflags : avx avx2 fma") == "5"
    assert mkl_cpu_type("vendor_id : AuthenticAMD\nflags : avx avx2 avx512f") == "5"
    assert mkl_cpu_type("vendor_id : AuthenticAMD\nflags : avx fma") is None
    assert mkl_cpu_type(f"vendor_id : GenuineIntel\nflags : {avx512}") is None


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 64), ("-1 100000", 64), (" ", 64), ("250000 100000", 3)])
def test_a_containers_quota_limits_the_threads(quota, cores):
    assert cores_within_quota(64, quota) == cores


@pytest.mark.parametrize(
    ("options", "on_cpu", "on_volta", "on_ampere"),
    [
        ({}, "float32", "float32", "float32"),
        ({"use_amp": True}, "float32", "float16", "float16"),
        ({"use_amp": True, "fp16": False}, "float32", "float32", "float32"),
        ({"bf16": "auto", "use_amp": True}, "float32", "float16", "bfloat16"),
        ({"bf16": "auto", "fp16": False}, "float32", "float32", "bfloat16"),
        ({"bf16": "true"}, None, None, "bfloat16"),
        ({"fp16": True}, None, "float16", "float16"),
    ],
    ids=str,
)
def test_precision(options, on_cpu, on_volta, on_ampere):
    for device, expected in ((CPU, on_cpu), (VOLTA, on_volta), (AMPERE, on_ampere)):
        if expected:
            assert resolve_precision(PrecisionOptions(**options), device).dtype == expected
        else:
            with pytest.raises(UserError, match="cannot compute"):
                resolve_precision(PrecisionOptions(**options), device)


def test_pure_half_precision_is_said_to_run_as_mixed():
    assert "O2 runs as O1" in resolve_precision(PrecisionOptions(fp16=True, amp_level="O2"), VOLTA).remarks[0]


def test_tf32_is_set_only_where_it_exists():
    assert [resolve_precision(PrecisionOptions(tf32=True), device).tf32 for device in (VOLTA, AMPERE)] == [None, True]


def test_the_flags_of_a_gpu():
    def flags(device, **options):
        options = PrecisionOptions(**options)
        return gpu_flags(resolve_precision(options, device), options.deterministic)

    assert flags(AMPERE) == flags(VOLTA, tf32=True) == {}
    for tf32 in (True, False):
        assert flags(AMPERE, tf32=tf32) == {"FLAGS_cublas_allow_tf32": tf32, "FLAGS_cudnn_allow_tf32": tf32}
    assert flags(VOLTA, deterministic=True) == {"FLAGS_embedding_deterministic": 1, "FLAGS_cudnn_deterministic": True}


def test_the_log_says_what_tf32_really_is(training, monkeypatch):
    monkeypatch.setattr(precision, "device_abilities", lambda: AMPERE)  # but the products stay those of a CPU
    outcome = run("train", **training, tf32=True, dry_run=True).ok()
    assert "tf32 is off" in outcome.out and "tf32 has no effect here" in outcome.err
    assert "has no effect" not in run("train", **training, tf32=False, dry_run=True).ok().err

    matmul = paddle.Tensor.__matmul__
    monkeypatch.setattr(paddle.Tensor, "__matmul__", lambda a, b: matmul(a.astype("float16").astype("float32"), b))
    assert precision.products_use_tf32()  # float16 has the same 10 bits


def test_a_cpu_falls_back_and_says_so(training, monkeypatch):
    monkeypatch.setattr("knover.runtime.cpu_bfloat16.is_supported", lambda: False)
    run("train", **training).ok()
    outcome = run("train", **training | {"save_path": "auto"}, bf16="auto", use_amp=True, tf32=True).ok()
    assert "Precision: float32; bf16=auto falls back to it on this device; tf32 does not apply here." in outcome.out
    assert losses("auto") == losses("out")
    run("train", **training | {"save_path": "forced"}, bf16=True).refused("bf16=auto")


def test_the_peak_memory_leaves_out_that_of_the_parent_process():
    child = "from knover.runtime import device; print(device.peak_memory_mb())"
    parent = f"import subprocess, sys; held = b'x' * 2**30; subprocess.run([sys.executable, '-c', {child!r}])"
    assert 5 < float(shell(sys.executable, "-c", parent, cwd=ROOT).ok().out) < 1000
