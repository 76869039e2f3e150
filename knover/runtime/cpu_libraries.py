"""The native libraries that Paddle's wheel for x86-64 Linux ships, and that Paddle has already loaded."""

import ctypes
from functools import cache
from pathlib import Path

import paddle

MKL = "libmklml_intel.so"
ONEDNN = "libdnnl.so.3"
OPENMP = "libiomp5.so"


@cache
def has(name: str) -> bool:
    return _path(name).exists()


def load(name: str, kind: type[ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL:
    return kind(str(_path(name)))


def _path(name: str) -> Path:
    return Path(paddle.__file__).parent / "libs" / name
