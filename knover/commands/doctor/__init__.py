"""A self-test on the user's own device, printed as Markdown for a bug report."""

import logging
import platform
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from knover import __version__
from knover.commands.doctor.check import Check
from knover.common.errors import UserError, counted
from knover.common.writing import explaining_write_errors
from knover.config.schema import option
from knover.planning.job_spec import JobSpec
from knover.planning.plan import ToolPlan
from knover.runtime import device

_PACKAGES = ("paddlepaddle", "paddlepaddle-gpu", "numpy", "onnxruntime", "safetensors", "tokenizers")
_LONGEST_REASON = 300


@dataclass(frozen=True)
class DoctorOptions:
    """The doctor"""

    check_layouts: bool = option(True, "Also train on several ranks, in each layout. This takes most of the time.")


def run(plan: ToolPlan) -> None:
    started = time.monotonic()
    device.start()
    from knover.commands.doctor.jobs import job_checks  # these load Paddle
    from knover.commands.doctor.kernels import kernel_checks
    from knover.commands.doctor.layouts import layout_checks

    print("| System | |\n|---|---|")
    for name, value in _system():
        print(f"| {name} | {value} |")
    print("\n| Check | Result | Found |\n|---|---|---|")
    with explaining_write_errors(Path(tempfile.gettempdir())):
        scratch = tempfile.TemporaryDirectory(prefix="knover-doctor-")
    with scratch as folder, _only_warnings():
        failed = _run_checks(kernel_checks()) + _run_checks(job_checks(Path(folder)))
        failed += _run_checks(layout_checks(Path(folder), plan.options.of(DoctorOptions).check_layouts))
    if failed:
        raise UserError(f"{counted(failed, 'check')} failed. Please report that, with both tables above.")
    print(f"\nNo check failed. This took {time.monotonic() - started:.0f} seconds.")


def _run_checks(checks: Iterable[Check]) -> int:
    """Print a row for each, and return how many failed."""
    failed = 0
    for check in checks:
        print(f"| {check.name} |", end=" ", flush=True)  # first, so that a kernel which kills the process is named
        if check.why_skipped:
            print(f"skipped | {check.why_skipped} |")
            continue
        try:
            passed, found = check.run()
        except Exception as error:  # Paddle has no one type for what a build or a device lacks
            passed, found = False, f"{type(error).__name__}: {error}"
        found = " ".join(found.replace("|", "/").split())[:_LONGEST_REASON]
        print(f"{'ok' if passed else '**FAILED**'} | {found} |", flush=True)
        failed += not passed
    return failed


def _system() -> Iterator[tuple[str, str]]:
    """Nothing here names the user or the machine."""
    import paddle

    yield "knover", __version__
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            yield package, metadata.version(package)
    if paddle.get_device() == "cpu":
        yield "device", f"{device.cpu_name()}, {counted(device.threads(), 'thread')}"
    else:
        major, minor = paddle.device.cuda.get_device_capability()
        yield "device", f"{paddle.device.cuda.get_device_name()}, compute capability {major}.{minor}"
        yield "CUDA", f"{paddle.version.cuda()}, with cuDNN {paddle.version.cudnn()}"
        yield "GPUs", str(paddle.device.cuda.device_count())
    yield "memory", f"{device.total_memory_bytes() / 2**30:.1f} GiB"


@contextmanager
def _only_warnings() -> Iterator[None]:
    """The tiny jobs' logs would bury the table."""
    logger = logging.getLogger("knover")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


SPEC = JobSpec(
    name="doctor",
    summary="Test this device's kernels, precisions and layouts of ranks, and print a table for a bug report.",
    run=run,
    options=(DoctorOptions,),
    never_takes=("yaml_config", "plugins"),
    prints_result=True,
)
