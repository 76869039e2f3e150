"""Choosing the device and the threads, and loading Paddle. Call `start` before anything imports Paddle."""

import ctypes
import importlib.util
import logging
import math
import os
import platform
import re
import resource
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from knover.runtime import rank_environment

logger = logging.getLogger(__name__)


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_FIRST_GPU = "/dev/nvidia0"

_threads = 1
_has_paddle = False


def threads() -> int:
    """How many threads this process computes with."""
    return _threads


def start(needs_paddle: bool = True) -> None:
    """Choose the threads and the device. The caller's logging and signals are left as they were.

    Without `needs_paddle`, Paddle's CPU build is not imported until `need_paddle` is called. A GPU build always is,
    since only it can tell which GPUs it sees.
    """
    global _threads
    _threads = max(usable_cores() // rank_environment.local_size(), 1)
    if cpu_type := mkl_cpu_type(cpu_info()):
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", cpu_type)
    if rank_environment.is_launched():
        os.environ.setdefault("GLOG_minloglevel", "2")  # errors only: each connection would be logged
    warnings.filterwarnings("ignore", message="No ccache found")
    if needs_paddle or rank_environment.is_launched() or "paddle" in sys.modules or not _is_cpu_build():
        device, advice = _start_paddle()
    else:
        device, advice = choose_device(has_gpu_build=False, gpus=0, machine_has_gpu=os.path.exists(_FIRST_GPU))
    if device != "cpu":
        logger.info(f"Device: {device}.")
    elif _threads == 1:
        logger.info("Device: cpu, 1 thread.")
    else:
        logger.info(f"Device: cpu, {_threads} threads.")
    if advice:
        logger.warning(advice)


def need_paddle() -> None:
    """Call this before importing Paddle, in code that may follow `start(needs_paddle=False)`."""
    if not _has_paddle:
        _start_paddle()


def has_paddle() -> bool:
    return _has_paddle


def is_gpu() -> bool:
    return "paddle" in sys.modules and sys.modules["paddle"].get_device() != "cpu"


def _start_paddle() -> tuple[str, str | None]:
    """Import Paddle and set its device. Returns what `choose_device` does."""
    global _has_paddle
    with _undoing_paddles_changes():
        import paddle

        paddle.disable_signal_handler()  # it would answer SIGTERM with a C++ stack trace
        paddle.base.core.set_num_threads(_threads)
    has_gpu_build = paddle.device.is_compiled_with_cuda()
    gpus = paddle.device.cuda.device_count() if has_gpu_build else 0
    device, advice = choose_device(has_gpu_build, gpus, machine_has_gpu=os.path.exists(_FIRST_GPU))
    if gpus and rank_environment.is_launched():
        device, advice = f"gpu:{paddle.distributed.ParallelEnv().device_id}", None
    paddle.set_device(device)
    _has_paddle = True
    return device, advice


def _is_cpu_build() -> bool:
    """Found without importing Paddle. False where it cannot be told."""
    found = importlib.util.find_spec("paddle")
    if not (found and found.origin):
        return False
    return names_no_gpu(_read(os.path.join(os.path.dirname(found.origin), "version", "__init__.py")))


def names_no_gpu(version_source: str) -> bool:
    """Whether the text of Paddle's `version` module says that it was built for neither CUDA nor ROCm."""
    versions = dict(re.findall(r"^(cuda|hip)_version\s*=\s*['\"]?([\w.]+)", version_source, re.MULTILINE))
    return versions.get("cuda") == "False" and versions.get("hip", "None") == "None"


@contextmanager
def _undoing_paddles_changes() -> Iterator[None]:
    root, requested = logging.getLogger(), os.environ.get("OMP_NUM_THREADS")
    level, handlers, on_termination = root.level, root.handlers[:], signal.getsignal(signal.SIGTERM)
    # Paddle prints a warning for any other value; set_num_threads is what its matrix products obey.
    os.environ["OMP_NUM_THREADS"] = "1"
    try:
        yield
    finally:
        del os.environ["OMP_NUM_THREADS"]
        if requested:
            os.environ["OMP_NUM_THREADS"] = requested
        root.setLevel(level)
        root.handlers[:] = handlers
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_termination)


def keep_freed_memory() -> None:
    """Stop glibc from returning freed pages to the system: each step frees its activations, and needs them again."""
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it takes
        set_option(_M_TRIM_THRESHOLD, 2**30)


def choose_device(has_gpu_build: bool, gpus: int, machine_has_gpu: bool) -> tuple[str, str | None]:
    """The device, and what the user should know about the GPUs that stay idle."""
    if gpus > 1:
        return "gpu:0", f"{gpus} GPUs are visible, but this job runs on one. scripts/distributed uses them all."
    if gpus:
        return "gpu:0", None
    if machine_has_gpu and not has_gpu_build:
        return "cpu", (
            "This machine has a GPU, but this Paddle is the CPU build. "
            "To switch, uninstall paddlepaddle and install paddlepaddle-gpu: see docs/install.md."
        )
    return "cpu", None


def cpu_info() -> str:
    return _read("/proc/cpuinfo")


def mkl_cpu_type(cpu_info: str) -> str | None:
    """Which kernels MKL must be told to use. Left to itself, it uses neither AVX2 nor AVX-512 on AMD."""
    words = set(cpu_info.split())
    if "AuthenticAMD" not in words or "avx2" not in words:
        return None
    has_avx512 = {"avx512f", "avx512cd", "avx512dq", "avx512bw", "avx512vl"} <= words
    return "7" if has_avx512 else "5"


def cpu_name() -> str:
    match = re.search(r"^model name\s*: (.*)", cpu_info(), re.MULTILINE)
    return match[1] if match else platform.processor()


def usable_cores() -> int:
    """OMP_NUM_THREADS, or else the cores that the affinity mask and a container's quota allow."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdecimal() and int(requested):
        return int(requested)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    version_1 = "/sys/fs/cgroup/cpu/cpu.cfs_"
    quota = _read("/sys/fs/cgroup/cpu.max") or f"{_read(version_1 + 'quota_us')} {_read(version_1 + 'period_us')}"
    return cores_within_quota(cores, quota)


def cores_within_quota(cores: int, quota: str) -> int:
    """`quota` is a cgroup's allowance and period, such as `150000 100000` or `max 100000`."""
    numbers = [int(word) for word in quota.split() if word.isdecimal()]
    if len(numbers) != 2 or not all(numbers):  # there is no limit
        return cores
    allowance, period = numbers
    return min(cores, math.ceil(allowance / period))


def total_memory_bytes() -> int:
    """Of the GPU where one is in use. Otherwise this rank's share of the machine's memory, or of its container's."""
    if is_gpu():
        import paddle

        return int(paddle.device.cuda.get_device_properties().total_memory)
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    container_limit = _read("/sys/fs/cgroup/memory.max").strip()
    if container_limit.isdecimal():
        total = min(total, int(container_limit))
    return total // rank_environment.local_size()


def peak_memory_mb() -> float:
    """Of the GPU where one is in use, else of this process."""
    if is_gpu():
        import paddle

        return float(paddle.device.cuda.max_memory_allocated()) / 2**20
    # On Linux, getrusage would count the peak of the process that started this one too.
    if own_peak := re.search(r"^VmHWM:\s*(\d+) kB", _read("/proc/self/status"), re.MULTILINE):
        return int(own_peak[1]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
