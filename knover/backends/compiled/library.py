"""Choosing the kernels for this CPU, and compiling them once. Without a C compiler, ONNX Runtime uses its own."""

import ctypes
import hashlib
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from knover.common.errors import UserError, excerpt
from knover.common.paths import cache_folder
from knover.runtime import device

logger = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent
# A fused multiply-add rounds differently, so the compiler must not choose where to use one.
_FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing")
_LIBRARY_FLAGS = ("-shared", "-fPIC", "-fvisibility=hidden")


class InstructionSet(NamedTuple):
    name: str
    features: tuple[str, ...]
    """As /proc/cpuinfo names them."""
    lanes: int
    """The float32 values in a vector."""


INSTRUCTION_SETS = (  # the fastest first
    InstructionSet("avx512_vnni", ("avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512_vnni"), 16),
    InstructionSet("avx512", ("avx2", "fma", "avx512f", "avx512bw", "avx512dq"), 16),
    InstructionSet("avx_vnni", ("avx2", "fma", "avx_vnni"), 8),
    InstructionSet("avx2", ("avx2", "fma"), 8),
)


class Kernels(NamedTuple):
    instructions: InstructionSet
    library: Path


def supported_instruction_sets() -> list[InstructionSet]:
    features = set(device.cpu_info().split())
    return [item for item in INSTRUCTION_SETS if features.issuperset(item.features)]


def find_kernels() -> Kernels | None:
    """The fastest that this machine can run, or those that KNOVER_KERNELS names. None means ONNX Runtime's own."""
    return _find_kernels(os.environ.get("KNOVER_KERNELS") or "auto", os.environ.get("CC") or "cc")


@cache
def _find_kernels(choice: str, compiler: str) -> Kernels | None:
    supported = {item.name: item for item in supported_instruction_sets()}
    choices = ["auto", "none", *supported]
    if choice not in choices:
        raise UserError(f"KNOVER_KERNELS is {excerpt(choice)}. On this CPU it can be one of: {', '.join(choices)}.")
    if choice == "none" or not supported:
        return None
    instructions = next(iter(supported.values())) if choice == "auto" else supported[choice]
    try:
        return Kernels(instructions, _library(instructions, compiler))
    except _CannotCompile as error:
        problem = f"knover's CPU kernels could not be compiled: {error}"
        if choice != "auto":
            raise UserError(f"{problem}\nInstall gcc or clang, or unset KNOVER_KERNELS.") from None
        logger.log(
            logging.INFO if isinstance(error, _NoCompiler) else logging.WARNING,  # an install needs no compiler
            f"{problem}\nONNX Runtime's slower ones are used. Install gcc or clang, or set KNOVER_KERNELS=none.",
        )
        return None


def set_num_threads(kernels: Kernels, count: int) -> None:
    """Into how many shares an operator divides its work. ONNX Runtime does not tell it the size of the pool."""
    ctypes.CDLL(str(kernels.library)).knover_set_num_threads(count)


class _CannotCompile(Exception):
    pass


class _NoCompiler(_CannotCompile):
    pass


def _folders() -> list[Path]:
    """Beside Python's compiled files, or in the user's cache if the package is read-only."""
    return [_SOURCES / "__pycache__", cache_folder() / "kernels"]


def _library(instructions: InstructionSet, compiler: str) -> Path:
    """A library's name has a checksum of its sources, and one of itself, so a stale or damaged one is never loaded."""
    flags = [*_FLAGS, *_LIBRARY_FLAGS, *(f"-m{name.replace('_', '')}" for name in instructions.features)]
    sources = sorted(_SOURCES.glob("*.[ch]"))
    stem = f"{instructions.name}-{_checksum(str(flags).encode(), *map(Path.read_bytes, sources))}"
    problem = ""
    for folder in _folders():
        for path in folder.glob(f"{stem}-*.so"):
            if _is_usable(path):
                return path
    for folder in _folders():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:  # jobs may race
                made = Path(scratch, "kernels.so")
                _compile(compiler, [*flags, *(str(path) for path in sources if path.suffix == ".c"), "-o", str(made)])
                path = made.replace(folder / f"{stem}-{_checksum(made.read_bytes())}.so")
            ctypes.CDLL(str(path))
            return path
        except OSError as error:
            problem = f"{error}. Set KNOVER_CACHE to a folder that can hold a program."
    raise _CannotCompile(problem)


def _is_usable(path: Path) -> bool:
    try:
        return path.stem.endswith(_checksum(path.read_bytes())) and bool(ctypes.CDLL(str(path)))
    except OSError:
        return False


def _compile(compiler: str, arguments: list[str]) -> None:
    try:
        program, *own_arguments = shlex.split(compiler)
    except ValueError:
        raise _CannotCompile(f"CC is {excerpt(compiler)}, which is not a command.") from None
    if not shutil.which(program):
        raise _NoCompiler(f"there is no C compiler named {program}.")
    logger.info("Compiling the kernels for this CPU, once.")
    command = [program, *own_arguments, *arguments, "-lm"]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise _CannotCompile(f"{program} ended with status {result.returncode}. {result.stderr[:500]}".strip())


def _checksum(*contents: bytes) -> str:
    return hashlib.sha256(b"".join(contents)).hexdigest()[:16]
