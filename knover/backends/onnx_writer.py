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
_PAGE = 4096
"""A weight that starts on a page can be mapped, and unmapped once ONNX Runtime has repacked it."""

Operand = str | float | Sequence[int] | NDArray[Any]
"""A value's name, or a constant. Python's integers become int64, and its floats float32."""


class GraphWriter:
    def __init__(self, weights_file: IO[bytes]) -> None:
        self._file = weights_file
        self._graph = onnx.GraphProto(name="knover")
        self._numbers = count()

    def input(self, name: str, dtype: type, shape: Sequence[str | int]) -> str:
        if all(item.name != name for item in self._graph.input):
            self._graph.input.append(_value_info(name, dtype, shape))
        return name

    def output(self, name: str, shape: Sequence[str | int]) -> None:
        self._graph.output.append(_value_info(name, np.float32, shape))

    def node(self, kind: str, operands: Sequence[Operand], outputs: list[str], **attributes: Any) -> list[str]:
        """An operator outside the standard has its domain before its name, as in com.microsoft.MatMulNBits."""
        domain, _, kind = kind.rpartition(".")
        inputs = [self._named(operand) for operand in operands]
        node = helper.make_node(kind, inputs, outputs, outputs[0], domain=domain or None, **attributes)
        self._graph.node.append(node)
        return outputs

    def op(self, kind: str, *operands: Operand, name: str = "", **attributes: Any) -> str:
        return self.node(kind, operands, [name or self._fresh(kind)], **attributes)[0]

    def split(self, value: str, parts: int, sizes: Operand | None = None, axis: int = -1) -> list[str]:
        """Without `sizes`, into equal parts."""
        outputs = [self._fresh("Split") for _ in range(parts)]
        if sizes is None:
            return self.node("Split", [value], outputs, axis=axis, num_outputs=parts)
        return self.node("Split", [value, sizes], outputs, axis=axis)

    def top_k(self, value: str, count: Operand, largest: bool = True) -> list[str]:
        """The values and their indices, along the last axis. Of equal values, the first comes first."""
        return self.node("TopK", [value, count], [self._fresh("TopK") for _ in range(2)], largest=int(largest))

    def constant(self, values: NDArray[Any]) -> str:
        name = self._fresh("constant")
        self._graph.initializer.append(numpy_helper.from_array(values, name))
        return name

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
        self._drop_unused_nodes()
        versions = {"": _OPSET} | {node.domain: 1 for node in self._graph.node if node.domain}
        model = helper.make_model(
            self._graph,
            opset_imports=[helper.make_opsetid(*item) for item in versions.items()],
            ir_version=_IR_VERSION,
            producer_name="knover",
            producer_version=__version__,
        )
        return bytes(model.SerializeToString())

    def _drop_unused_nodes(self) -> None:
        needed = {item.name for item in self._graph.output}
        for index in reversed(range(len(self._graph.node))):
            node = self._graph.node[index]
            if needed.isdisjoint(node.output):
                del self._graph.node[index]
            else:
                needed.update(node.input)

    def _named(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        if isinstance(operand, np.ndarray):
            return self.constant(operand)
        return self.constant(np.array(operand, np.float32 if isinstance(operand, float) else np.int64))

    def _fresh(self, kind: str) -> str:
        return f"{kind}_{next(self._numbers)}"


def _value_info(name: str, dtype: type, shape: Sequence[str | int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
