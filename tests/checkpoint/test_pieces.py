"""Tensors that are stored in pieces, and the file writer against the library's."""

import hashlib
import math
import tempfile
import weakref
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from knover.checkpoint.pieces import Piece, TensorFiles, choose_writers, write_tensor_file
from knover.common.errors import UserError
from knover.common.regions import flat_regions, slices, whole_region


def runs(size):
    bounds = st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True)
    return bounds.map(lambda pair: range(*sorted(pair)))


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.data())
def test_any_part_is_read_from_any_division(shape, data):
    """The ranks split the last axis, and then each flattened half, as tensor parallelism with sharding does."""
    tensor = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    column = data.draw(st.integers(0, shape[-1] - 1))
    halves = [(*whole_region(shape[:-1]), columns) for columns in (range(column), range(column, shape[-1])) if columns]
    with tempfile.TemporaryDirectory() as folder:
        paths = []
        for half in halves:
            flat = tensor[slices(half)].ravel()
            for start, stop in pairwise(sorted({0, len(flat), *data.draw(st.sets(st.integers(0, len(flat))))})):
                regions = flat_regions(half, range(start, stop))
                pieces = {Piece("w", region, tensor.shape).key: tensor[slices(region)] for region in regions}
                assert np.concatenate(list(pieces.values()), axis=None).tolist() == flat[start:stop].tolist()
                assert len(regions) <= 2 * len(shape) - 1
                paths.append(Path(folder, str(len(paths))))
                safetensors.numpy.save_file({key: values.copy() for key, values in pieces.items()}, paths[-1])
        files = TensorFiles(paths, UserError)
        assert files.shapes == {"w": tensor.shape}
        np.testing.assert_array_equal(files.read("w"), tensor)
        wanted = tuple(data.draw(runs(size)) for size in shape)
        np.testing.assert_array_equal(files.read("w", wanted), tensor[slices(wanted)])


@pytest.mark.parametrize("names", [[], ["b", "a.10", "a.9", "moment1/a[0:3,0:2]", "é"]])
def test_the_writer_gives_the_librarys_bytes(names, tmp_path):
    rng = np.random.default_rng(0)
    tensors = {name: rng.random((size + 1, 3), np.float32).T for size, name in enumerate(names)}
    expected = safetensors.numpy.save({name: np.ascontiguousarray(values) for name, values in tensors.items()})
    entry = write_tensor_file(tmp_path / "file", tensors)
    assert (tmp_path / "file").read_bytes() == expected
    assert entry == {"bytes": len(expected), "sha256": hashlib.sha256(expected).hexdigest()}


def test_the_writer_fetches_one_tensor_at_a_time(tmp_path):
    fetched = []

    class OnAGpu:
        shape = (4,)

        def __array__(self, dtype=None, copy=None):
            assert not any(reference() is not None for reference in fetched)
            values = np.ones(4, np.float32)
            fetched.append(weakref.ref(values))
            return values

    write_tensor_file(tmp_path / "file", {name: OnAGpu() for name in "abc"})
    assert len(fetched) == 3


def test_the_lowest_rank_that_holds_a_piece_writes_it():
    tied, expert = Piece("tied", (range(4),), (4,)), Piece("expert", (range(4),), (4,))
    first, second = Piece("split", (range(2),), (4,)), Piece("split", (range(2, 4),), (4,))
    held = [[tied, first], [second], [first, expert], [tied, second, expert]]
    assert choose_writers(held) == {tied: 0, first: 0, second: 1, expert: 2}
    with pytest.raises(ValueError, match="split"):
        choose_writers([[tied, first]])


@pytest.mark.parametrize(
    ("keys", "problem"), [(["w[0:2]", "w[4:6]"], "do not fit"), (["w", "w[0:2]"], "do not fit"), (["w[0:3]"], "read")]
)
def test_pieces_that_do_not_make_a_tensor_are_damage(keys, problem, tmp_path):
    write_tensor_file(tmp_path / "file", dict.fromkeys(keys, np.zeros(2, np.float32)))
    with pytest.raises(UserError, match=problem):
        TensorFiles([tmp_path / "file"], UserError)
