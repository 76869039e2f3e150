"""Random streams that depend on a key alone, so batching, order and resuming cannot change them."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def derive_seed(*key: object) -> int:
    """A 63-bit seed from numbers, strings and lists of them."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def random_stream(*key: object) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*key))


def truncated_normal(rng: np.random.Generator, shape: Sequence[int], deviation: float) -> NDArray[np.float32]:
    """Values beyond two deviations are drawn again."""
    values = rng.standard_normal(math.prod(shape), np.float32)
    redrawn = np.flatnonzero(np.abs(values) > 2)
    while len(redrawn):
        values[redrawn] = rng.standard_normal(len(redrawn), np.float32)
        redrawn = redrawn[np.abs(values[redrawn]) > 2]
    return values.reshape(tuple(shape)) * np.float32(deviation)
