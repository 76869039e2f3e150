"""A model that was exported for inference: an ONNX graph, with all that a job needs to use it."""

from pathlib import Path

from knover.checkpoint.base import Array, Reference
from knover.checkpoint.manifest import SealedFolder
from knover.common.errors import UserError

FORMAT_VERSION = 1
EXPORT_MANIFEST = "inference_model.json"
ONNX_GRAPH = "model.onnx"
ONNX_WEIGHTS = "model.onnx.data"


class ExportedModel(SealedFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path, EXPORT_MANIFEST, FORMAT_VERSION)
        self.shapes = {name: tuple(shape) for name, shape in self._manifest["shapes"].items()}
        self.quantization: str = self._manifest["quantization"]
        self._check_size(ONNX_WEIGHTS)

    def weight(self, name: str) -> Array:
        raise self.not_a_checkpoint()

    def reference(self) -> Reference:
        raise self.not_a_checkpoint()

    def fingerprint(self) -> list[str]:
        return [self._files[name]["sha256"] for name in (ONNX_GRAPH, ONNX_WEIGHTS)]

    def verify(self, for_resuming: bool) -> None:
        self._verify([ONNX_GRAPH, ONNX_WEIGHTS])

    def not_a_checkpoint(self) -> UserError:
        return UserError(
            f"{self.path} is an ONNX export, which this job cannot use. Name the checkpoint that it was made from."
        )
