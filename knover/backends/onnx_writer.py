"""Writing an ONNX graph, with its weights streamed to a file beside it."""

from collections.abc import Sequence
from itertools import count
from typing import IO, Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from knover import __version__
from knover.checkpoint.exported import ONNX_WEIGHTS

_OPSET, _IR_VERSION = 23, 11
_CONTRIB = "com.microsoft"
_PAGE = 4096
"""A weight that starts on a page can be mapped, and dropped once it is packed."""

Operand = str | int | Sequence[int] | NDArray[Any]
"""A value's name, or a constant."""


class GraphWriter:
    def __init__(self, weights_file: IO[bytes]) -> None:
        self._file = weights_file
        self._graph = onnx.GraphProto(name="knover")
        self._numbers = count()

    def input(self, name: str, dtype: type, shape: Sequence[str | int]) -> str:
        self._graph.input.append(_described(name, dtype, shape))
        return name

    def output(self, name: str, shape: Sequence[str | int]) -> None:
        self._graph.output.append(_described(name, np.float32, shape))

    def op(self, kind: str, *operands: Operand, name: str = "", **attributes: Any) -> str:
        return self._node(kind, operands, [name or self._fresh(kind)], attributes)[0]

    def split(self, value: str, sizes: Sequence[int]) -> list[str]:
        return self._node("Split", [value, sizes], [self._fresh("Split") for _ in sizes], {"axis": -1})

    def weight(self, name: str, values: NDArray[Any]) -> str:
        self._file.write(bytes(-self._file.tell() % _PAGE))
        stored = self._graph.initializer.add(
            name=name,
            dims=values.shape,
            data_type=helper.np_dtype_to_tensor_dtype(values.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
        )
        for key, value in (("location", ONNX_WEIGHTS), ("offset", self._file.tell()), ("length", values.nbytes)):
            stored.external_data.add(key=key, value=str(value))
        self._file.write(np.ascontiguousarray(values).data)
        return name

    def serialized(self) -> bytes:
        versions = {"": _OPSET} | {node.domain: 1 for node in self._graph.node if node.domain}
        model = helper.make_model(
            self._graph,
            opset_imports=[helper.make_opsetid(*item) for item in versions.items()],
            ir_version=_IR_VERSION,
            producer_name="knover",
            producer_version=__version__,
        )
        return bytes(model.SerializeToString())

    def _node(
        self, kind: str, operands: Sequence[Operand], outputs: list[str], attributes: dict[str, Any]
    ) -> list[str]:
        domain = _CONTRIB if kind == "MatMulNBits" else None
        inputs = [self._named(operand) for operand in operands]
        self._graph.node.append(helper.make_node(kind, inputs, outputs, outputs[0], domain=domain, **attributes))
        return outputs

    def _named(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        values = operand if isinstance(operand, np.ndarray) else np.array(operand, np.int64)
        name = self._fresh("constant")
        self._graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    def _fresh(self, kind: str) -> str:
        return f"{kind}_{next(self._numbers)}"


def _described(name: str, dtype: type, shape: Sequence[str | int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
