"""Random streams that depend on a key alone, so batching, order and resuming cannot change them."""

import hashlib

import numpy as np


def derive_seed(*key: object) -> int:
    """A 63-bit seed from numbers, strings and lists of them."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def random_stream(*key: object) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*key))
