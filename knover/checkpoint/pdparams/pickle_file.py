"""The arrays in a file from paddle.save.

Such a file is a pickle, and unpickling calls whatever a file names. So this module parses it: it knows the few
instructions that build a dict of NumPy arrays, and imports and calls nothing. Values stay on disk until they are read.
"""

import io
import math
import pickletools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from knover.checkpoint.base import Array
from knover.checkpoint.variable_file import as_float32
from knover.common.errors import UserError, excerpt

_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
# The instructions that hold text or bytes, each with the size of its length field.
_TEXTS = {"SHORT_BINUNICODE": 1, "BINUNICODE": 4, "BINUNICODE8": 8}
_BYTES = {"SHORT_BINBYTES": 1, "BINBYTES": 4, "BINBYTES8": 8, "SHORT_BINSTRING": 1, "BINSTRING": 4}
_NUMBERS = ("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LONGEST_NAME = 1024
# The functions and classes that such a file names, and our word for each.
_GLOBALS = {
    "numpy.core.multiarray._reconstruct": "array",
    "numpy._core.multiarray._reconstruct": "array",
    "numpy.core.multiarray.scalar": "scalar",
    "numpy._core.multiarray.scalar": "scalar",
    "numpy.ndarray": "ndarray",
    "numpy.dtype": "dtype",
    "collections.OrderedDict": "dict",
    "builtins.tuple": "tuple",
    "__builtin__.tuple": "tuple",
    "_codecs.encode": "encode",
}
_LARGE_ARRAYS = "UnpackBigParamInfor@@"


@dataclass(frozen=True)
class _Span:
    """Bytes that were left in the file."""

    offset: int
    length: int
    is_text: bool
    """Protocol 2 has no bytes, and writes each one as a character in UTF-8."""


@dataclass(frozen=True)
class _Global:
    kind: str


@dataclass
class _Dtype:
    code: str


@dataclass
class PickledArray:
    path: Path
    shape: tuple[int, ...] = ()
    dtype: str = "<f4"
    is_fortran: bool = False
    chunks: tuple[_Span | str, ...] = ()
    """Its bytes. Protocols 2 and 3 cut an array of 1 GiB or more into several. A short run is text in Latin-1."""

    def read(self) -> Array:
        try:
            values = np.frombuffer(b"".join(map(self._bytes_of, self.chunks)), self.dtype)
            values = values.reshape(self.shape, order="F" if self.is_fortran else "C")
        except ValueError:
            raise _damaged(self.path) from None
        return np.require(as_float32(values), requirements=("C", "W"))

    def _bytes_of(self, chunk: _Span | str) -> bytes:
        if isinstance(chunk, str):
            return chunk.encode("latin-1")
        with self.path.open("rb") as file:
            file.seek(chunk.offset)
            data = file.read(chunk.length)
        return data.decode().encode("latin-1") if chunk.is_text else data


def read_pickled_dict(path: Path) -> dict[str, Any]:
    """The file's dict, with a PickledArray for each array."""
    try:
        with path.open("rb") as file:
            _check_start(path, file.read(64))
            file.seek(0)
            content = _Parser(path, file).parse()
        for name, cut in content.pop(_LARGE_ARRAYS, {}).items():
            slices = [content.pop(key) for key in cut["slices"]]
            chunks = tuple(chunk for part in slices for chunk in part.chunks)
            content[name] = PickledArray(path, _shape(cut["OriginShape"]), slices[0].dtype, chunks=chunks)
        return {name: _without_tensor_name(value) for name, value in content.items()}
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise _damaged(path) from None


def _check_start(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the weights. Run git lfs pull.")
    if not start.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04")):
        raise UserError(
            f"{path} was not written by paddle.save: it starts with {excerpt(start.decode('latin-1'), 24)}. "
            "Unpack it if it is an archive, or download it again."
        )


def _without_tensor_name(value: Any) -> Any:
    """Outside a plain state dict, Paddle saves a tensor as a pair of its internal name and its array."""
    is_pair = isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], PickledArray)
    return value[1] if is_pair else value


def _damaged(path: Path) -> UserError:
    return UserError(f"{path} is damaged or incomplete. Copy or download it again.")


def _shape(sizes: Any) -> tuple[int, ...]:
    if not all(isinstance(size, int) and size >= 0 for size in sizes):
        raise ValueError
    return tuple(sizes)


class _Parser:
    """Pickle's stack machine, for plain data only. A malformed file raises one of the usual built-in errors."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path = path
        self._file = file
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def parse(self) -> Any:
        while (opcode := _OPCODES[self._file.read(1)]).name != "STOP":
            if opcode.name in _TEXTS or opcode.name in _BYTES:
                self._stack.append(self._text_or_span(opcode.name))
            else:
                self._step(opcode.name, opcode.arg.reader(self._file) if opcode.arg else None)
        return self._stack.pop()

    def _text_or_span(self, instruction: str) -> _Span | str:
        is_text = instruction in _TEXTS
        length = int.from_bytes(self._file.read((_TEXTS | _BYTES)[instruction]), "little")
        if length <= _LONGEST_NAME:
            return self._file.read(length).decode("utf-8" if is_text else "latin-1")
        return _Span(self._file.seek(length, io.SEEK_CUR) - length, length, is_text)

    def _step(self, instruction: str, operand: Any) -> None:
        stack = self._stack
        if instruction in _NUMBERS:
            stack.append(operand)
        elif instruction in _CONSTANTS:
            stack.append(_CONSTANTS[instruction])
        elif instruction == "EMPTY_DICT":
            stack.append({})
        elif instruction == "EMPTY_LIST":
            stack.append([])
        elif instruction == "MARK":
            self._marks.append(len(stack))
        elif instruction in ("TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"):
            stack.append(tuple(self._pop(None if instruction == "TUPLE" else int(instruction[-1]))))
        elif instruction in ("APPEND", "APPENDS"):
            items = self._pop(1 if instruction == "APPEND" else None)
            stack[-1].extend(items)
        elif instruction in ("SETITEM", "SETITEMS"):
            items = self._pop(2 if instruction == "SETITEM" else None)
            if not all(isinstance(key, str) for key in items[::2]):
                raise self._not_weights("a key that is not a name")
            stack[-1].update(zip(items[::2], items[1::2], strict=True))
        elif instruction in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self._memo[len(self._memo) if operand is None else operand] = stack[-1]
        elif instruction in ("BINGET", "LONG_BINGET"):
            stack.append(self._memo[operand])
        elif instruction in ("GLOBAL", "STACK_GLOBAL"):
            name = ".".join(operand.split(" ") if operand else self._pop(2))
            if name not in _GLOBALS:
                raise self._not_weights(f"a reference to the Python code {excerpt(name)}, which is never run here")
            stack.append(_Global(_GLOBALS[name]))
        elif instruction == "REDUCE":
            stack.append(self._construct(*self._pop(2)))
        elif instruction == "BUILD":
            state = stack.pop()
            self._fill(stack[-1], state)
        elif instruction not in ("PROTO", "FRAME"):
            raise self._not_weights(f"the pickle instruction {instruction}")

    def _pop(self, count: int | None) -> list[Any]:
        """The top `count` items, or with None all since the last mark."""
        start = self._marks.pop() if count is None else len(self._stack) - count
        items = self._stack[start:]
        del self._stack[start:]
        return items

    def _construct(self, function: _Global, arguments: tuple[Any, ...]) -> Any:
        if function.kind == "array":
            return PickledArray(self._path)
        if function.kind == "dtype":
            if not re.fullmatch("f[248]|[iu][1248]|b1", arguments[0]):
                raise self._not_weights("an array of something other than numbers")
            return _Dtype(arguments[0])
        if function.kind == "dict":
            return {}
        if function.kind in ("tuple", "encode"):  # the argument serves as it is
            return arguments[0]
        return None  # a NumPy scalar, such as a scheduler's last rate, which nothing reads

    def _fill(self, target: Any, state: tuple[Any, ...]) -> None:
        if isinstance(target, _Dtype):
            target.code = (">" if state[1] == ">" else "<") + target.code[-2:]
        elif isinstance(target, PickledArray):
            _, shape, dtype, target.is_fortran, data = state
            target.shape, target.dtype, target.chunks = _shape(shape), dtype.code, (data,)
            length = len(data) if isinstance(data, str) else data.length
            if length < math.prod(target.shape) * np.dtype(target.dtype).itemsize:
                raise ValueError

    def _not_weights(self, what: str) -> UserError:
        return UserError(
            f"{self._path} holds more than named arrays: {what}. "
            "If you trust the file, load it with Paddle and save only the model's state_dict()."
        )
