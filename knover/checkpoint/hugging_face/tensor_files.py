"""Reading and writing safetensors files as transformers and peft lay them out."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
from numpy.typing import NDArray

from knover.checkpoint.base import Array
from knover.checkpoint.manifest import write_json
from knover.checkpoint.native import write_tensors
from knover.common.errors import UserError

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
TORCH_METADATA = {"format": "pt"}


class StoredTensor(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> Array:
        import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)

        with safetensors.safe_open(self.file, "numpy") as file:
            array: Array = file.get_tensor(self.key)
        return array


def list_tensors(paths: Iterable[Path]) -> list[StoredTensor]:
    """Reads only the files' headers."""
    tensors = []
    for path in paths:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                for key in file.keys():  # noqa: SIM118
                    header = file.get_slice(key)
                    tensors.append(StoredTensor(path, key, tuple(header.get_shape()), header.get_dtype()))
        except (safetensors.SafetensorError, OSError) as error:
            raise UserError(f"{path} is damaged ({error}). Download it again.") from None
    return tensors


def placeholder(shape: tuple[int, ...]) -> Array:
    """An array that takes no memory, for working out the shape that a conversion gives."""
    return np.broadcast_to(np.float32(0), shape)


def cast(tensor: Array, dtype: str, name: str) -> NDArray[Any]:
    """A contiguous copy in float32, float16 or bfloat16. `name` is for the error if a value does not fit."""
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)

    if not np.isfinite(tensor).all():
        raise UserError(f"The weight {name} is not finite. Use an earlier checkpoint.")
    if dtype == "float16" and np.abs(tensor).max() > np.finfo(np.float16).max:
        raise UserError(f"The weight {name} is too large for float16. Export it in bfloat16 or float32.")
    return np.ascontiguousarray(tensor, np.dtype(dtype))


def plan_shards(sizes: Mapping[str, int], max_shard_size: str) -> dict[str, list[str]]:
    """The tensors of each file, from their sizes in bytes. Raises ValueError unless the limit is like `5GB`."""
    from huggingface_hub import split_state_dict_into_shards_factory  # slow to import

    split = split_state_dict_into_shards_factory(
        dict(sizes), get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=max_shard_size
    )
    return split.filename_to_tensors


def write_shards(
    folder: Path, sizes: Mapping[str, int], max_shard_size: str, tensor_of: Callable[[str], NDArray[Any]]
) -> None:
    """Write beside a config.json. Only one shard is in memory at a time."""
    shards = plan_shards(sizes, max_shard_size)
    for file, names in shards.items():
        write_tensors(folder / file, {name: tensor_of(name) for name in names}, TORCH_METADATA)
    if len(shards) > 1:
        weight_map = {name: file for file, names in shards.items() for name in names}
        write_json(folder / WEIGHTS_INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map})
