"""oneDNN's kernels on contiguous NumPy arrays. Each makes one pass, on all threads, where NumPy would make several.

Paddle ships the library, but does not use it in dynamic mode. The numbers below are from its dnnl_types.h.
"""

import ctypes
import math
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p
from enum import IntEnum
from functools import cache, lru_cache
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from knover.runtime import cpu_libraries
from knover.runtime.tensors import Floats

ACTIVATIONS = {"gelu": 0x31, "gelu_new": 0x2B, "silu": 0x2C, "swish": 0x2C}

_CPU, _IN_ORDER, _CALLERS_SCRATCHPAD, _QUERY_SCRATCHPAD = 1, 1, 1, 136
_BFLOAT16, _FLOAT32 = 2, 3
_FORWARD, _BACKWARD = 64, 128
_SOFTMAX, _USE_SCALE_AND_SHIFT = 0x30000, 6
_MOST_DIMS = 12


class _Role(IntEnum):
    """What an array is to a primitive."""

    SOURCE = 1
    RESULT = 17
    MEAN = 49
    VARIANCE = 50
    SCALE = 51
    SHIFT = 52
    SCRATCHPAD = 80
    SOURCE_GRAD = 129
    RESULT_GRAD = 145
    SCALE_GRAD = 255
    SHIFT_GRAD = 256


_NORM_ROLES = _Role.SOURCE, _Role.SCALE, _Role.SHIFT, _Role.MEAN, _Role.VARIANCE


def is_available() -> bool:
    return cpu_libraries.has(cpu_libraries.ONEDNN)


def can_sum_over_threads() -> bool:
    """A layer norm's gradient adds up a part from each thread, so OpenMP must start all the threads asked for."""
    return is_available() and not any(name in os.environ for name in ("OMP_DYNAMIC", "OMP_THREAD_LIMIT"))


def activation(name: str, values: Floats, out: Floats) -> None:
    _activation(name, values.size).run({_Role.SOURCE: values, _Role.RESULT: out})


def activation_grad(name: str, values: Floats, grad: Floats, out: Floats) -> None:
    """`values` are the activation's input. `out` may be `grad`."""
    _activation_grad(name, values.size).run({_Role.SOURCE: values, _Role.RESULT_GRAD: grad, _Role.SOURCE_GRAD: out})


def softmax(scores: Floats) -> None:
    """In place, along the last axis."""
    _softmax(*_as_matrix(scores)).run({_Role.SOURCE: scores, _Role.RESULT: scores})


def softmax_grad(weights: Floats, grad: Floats) -> None:
    """Turn the gradient of a softmax's `weights`, in place, into that of its scores."""
    _softmax_grad(*_as_matrix(grad)).run({_Role.RESULT: weights, _Role.RESULT_GRAD: grad, _Role.SOURCE_GRAD: grad})


def layer_norm(epsilon: float, arrays: Sequence[Floats], out: Floats) -> None:
    """`arrays` are the values, scale and shift, and then each row's mean and variance, which are filled."""
    _layer_norm(epsilon, *out.shape).run(dict(zip((*_NORM_ROLES, _Role.RESULT), (*arrays, out), strict=True)))


def layer_norm_grad(epsilon: float, arrays: Sequence[Floats], grad: Floats, out: Sequence[Floats]) -> None:
    """`arrays` are those of the forward pass. `out` takes the gradients of the values, scale and shift."""
    roles = *_NORM_ROLES, _Role.RESULT_GRAD, _Role.SOURCE_GRAD, _Role.SCALE_GRAD, _Role.SHIFT_GRAD
    _layer_norm_grad(epsilon, *grad.shape).run(dict(zip(roles, (*arrays, grad, *out), strict=True)))


def round_to_bfloat16(values: Floats, out: NDArray[np.int16]) -> None:
    _rounding(values.size).run({_Role.SOURCE: values, _Role.RESULT: out})


class _Dense(NamedTuple):
    """The layout of a contiguous array."""

    shape: tuple[int, ...]
    dtype: int = _FLOAT32


class _Argument(ctypes.Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p))


class _Primitive:
    """A kernel that oneDNN has compiled for certain shapes. Any thread may run it."""

    def __init__(self, kind: str, layouts: Mapping[_Role, _Dense], *settings: object) -> None:
        """`settings` are the arguments of dnnl_KIND_primitive_desc_create, without its result and its attributes."""
        described = {layout: self._describe(layout) for layout in layouts.values()}
        settings = tuple(described[item] if isinstance(item, _Dense) else item for item in settings)
        self.descriptor = self._own("primitive_desc", _create(f"{kind}_primitive_desc_create", *settings, _options()))
        self._handle = self._own("primitive", _create("primitive_create", self.descriptor))
        self._layouts = {role: described[layout] for role, layout in layouts.items()}
        scratchpad = c_void_p(_library().dnnl_primitive_desc_query_md(self.descriptor, _QUERY_SCRATCHPAD, 0))
        self._layouts[_Role.SCRATCHPAD] = scratchpad
        self._bytes = {role: _library().dnnl_memory_desc_get_size(layout) for role, layout in self._layouts.items()}
        self._by_thread: dict[int, Any] = {}

    def run(self, arrays: dict[_Role, NDArray[Any]]) -> None:
        thread = threading.get_ident()
        if thread not in self._by_thread:
            self._by_thread[thread] = self._new_arguments()
        stream, memories, arguments = self._by_thread[thread]
        arrays[_Role.SCRATCHPAD] = np.empty(self._bytes[_Role.SCRATCHPAD], np.uint8)
        for role, memory in memories.items():
            array = arrays[role]
            if array.nbytes != self._bytes[role] or not array.flags.c_contiguous:
                raise ValueError(f"{role.name} must be {self._bytes[role]} contiguous bytes, but is {array.shape}.")
            _library().dnnl_memory_set_data_handle(memory, c_void_p(array.ctypes.data))
        _check("primitive_execute", _execute()(self._handle, stream, len(arguments), arguments))

    def _new_arguments(self) -> tuple[c_void_p, dict[_Role, c_void_p], Any]:
        memories = {
            role: self._own("memory", _create("memory_create", layout, _engine(), None))
            for role, layout in self._layouts.items()
        }
        stream = self._own("stream", _create("stream_create", _engine(), _IN_ORDER))
        return stream, memories, (_Argument * len(memories))(*starmap(_Argument, memories.items()))

    def _describe(self, layout: _Dense) -> c_void_p:
        shape = (c_int64 * _MOST_DIMS)(*layout.shape)
        handle = _create("memory_desc_create_with_strides", len(layout.shape), shape, layout.dtype, None)
        return self._own("memory_desc", handle)

    def _own(self, kind: str, handle: c_void_p) -> c_void_p:
        weakref.finalize(self, getattr(_library(), f"dnnl_{kind}_destroy"), handle).atexit = False
        return handle


# Nearly every batch has shapes of its own, which all the layers share.
_cached = lru_cache(128)


@_cached
def _activation(name: str, size: int) -> _Primitive:
    flat = _Dense((size,))
    layouts = dict.fromkeys([_Role.SOURCE, _Role.RESULT], flat)
    settings = _FORWARD, ACTIVATIONS[name], flat, flat, c_float(1), c_float(0)
    return _Primitive("eltwise_forward", layouts, _engine(), *settings)


@_cached
def _activation_grad(name: str, size: int) -> _Primitive:
    flat, forward = _Dense((size,)), _activation(name, size)
    layouts = dict.fromkeys([_Role.SOURCE, _Role.RESULT_GRAD, _Role.SOURCE_GRAD], flat)
    settings = ACTIVATIONS[name], flat, flat, flat, c_float(1), c_float(0), forward.descriptor
    return _Primitive("eltwise_backward", layouts, _engine(), *settings)


@_cached
def _softmax(rows: int, width: int) -> _Primitive:
    matrix = _Dense((rows, width))
    layouts = dict.fromkeys([_Role.SOURCE, _Role.RESULT], matrix)
    return _Primitive("softmax_forward", layouts, _engine(), _FORWARD, _SOFTMAX, matrix, matrix, 1)


@_cached
def _softmax_grad(rows: int, width: int) -> _Primitive:
    matrix, forward = _Dense((rows, width)), _softmax(rows, width)
    layouts = dict.fromkeys([_Role.RESULT, _Role.RESULT_GRAD, _Role.SOURCE_GRAD], matrix)
    return _Primitive("softmax_backward", layouts, _engine(), _SOFTMAX, matrix, matrix, matrix, 1, forward.descriptor)


@_cached
def _layer_norm(epsilon: float, rows: int, width: int) -> _Primitive:
    matrix, by_row = _Dense((rows, width)), _Dense((rows,))
    layouts = dict.fromkeys([_Role.SOURCE, _Role.RESULT], matrix)
    layouts |= dict.fromkeys([_Role.MEAN, _Role.VARIANCE], by_row)
    layouts |= dict.fromkeys([_Role.SCALE, _Role.SHIFT], _Dense((width,)))
    settings = _FORWARD, matrix, matrix, by_row, c_float(epsilon), _USE_SCALE_AND_SHIFT
    return _Primitive("layer_normalization_forward", layouts, _engine(), *settings)


@_cached
def _layer_norm_grad(epsilon: float, rows: int, width: int) -> _Primitive:
    matrix, by_row, forward = _Dense((rows, width)), _Dense((rows,)), _layer_norm(epsilon, rows, width)
    layouts = dict.fromkeys([_Role.SOURCE, _Role.RESULT_GRAD, _Role.SOURCE_GRAD], matrix)
    layouts |= dict.fromkeys([_Role.MEAN, _Role.VARIANCE], by_row)
    layouts |= dict.fromkeys([_Role.SCALE, _Role.SHIFT, _Role.SCALE_GRAD, _Role.SHIFT_GRAD], _Dense((width,)))
    settings = _BACKWARD, matrix, matrix, matrix, by_row, c_float(epsilon), _USE_SCALE_AND_SHIFT, forward.descriptor
    return _Primitive("layer_normalization_backward", layouts, _engine(), *settings)


@_cached
def _rounding(size: int) -> _Primitive:
    wide, narrow = _Dense((size,)), _Dense((size,), _BFLOAT16)
    return _Primitive("reorder", {_Role.SOURCE: wide, _Role.RESULT: narrow}, wide, _engine(), narrow, _engine())


def _as_matrix(values: Floats) -> tuple[int, int]:
    return math.prod(values.shape[:-1]), values.shape[-1]


def _create(function: str, *arguments: object) -> c_void_p:
    handle = c_void_p()
    _check(function, getattr(_library(), f"dnnl_{function}")(byref(handle), *arguments))
    return handle


def _check(function: str, status: int) -> None:
    if status:
        raise RuntimeError(f"oneDNN's {function} failed with status {status}.")


@cache
def _engine() -> c_void_p:
    return _create("engine_create", _CPU, c_size_t(0))


@cache
def _options() -> c_void_p:
    """With a scratchpad of its own, a primitive could run only on the thread that made it."""
    options = _create("primitive_attr_create")
    _check("set_scratchpad_mode", _library().dnnl_primitive_attr_set_scratchpad_mode(options, _CALLERS_SCRATCHPAD))
    return options


@cache
def _execute() -> Any:
    return cpu_libraries.load(cpu_libraries.ONEDNN).dnnl_primitive_execute


@cache
def _library() -> ctypes.CDLL:
    """For the short calls, which keep the interpreter's lock: handing it over would take longer than they do."""
    library = cpu_libraries.load(cpu_libraries.ONEDNN, ctypes.PyDLL)
    library.dnnl_primitive_desc_query_md.restype = c_void_p
    library.dnnl_memory_desc_get_size.restype = c_size_t
    return library
