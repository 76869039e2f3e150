"""Writing a run's checkpoints, each rank its own part. The ranks exchange names and checksums, never values."""

import logging
import math
import shutil
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from paddle import Tensor

from knover.checkpoint.base import Array
from knover.checkpoint.manifest import FileEntry
from knover.checkpoint.native import TRAINING_TENSORS, WEIGHTS, Snapshot, file_of_rank, finish_snapshot
from knover.checkpoint.pieces import Piece, Values, choose_writers, write_tensor_file
from knover.checkpoint.store import LATEST, CheckpointStore
from knover.common.errors import UserError, some_of
from knover.common.regions import shape_of
from knover.config.training_options import SavingOptions
from knover.runtime.ranks import Ranks

logger = logging.getLogger(__name__)

T = TypeVar("T")

Held = tuple[list[Piece], Tensor]
"""A rank's tensor, and the pieces that it consists of when it is flattened."""


class CheckpointWriter:
    """Every rank must make the same calls. `weights` and `training_tensors` say what this one holds."""

    def __init__(
        self,
        store: CheckpointStore,
        ranks: Ranks,
        options: SavingOptions,
        weights: Iterable[Held],
        training_tensors: Iterable[Held],
    ) -> None:
        self._store = store
        self._ranks = ranks
        self._options = options
        self._own_pieces: set[Piece] = set()
        self._file_names: dict[str, str] = {}
        for file, held in ((WEIGHTS, weights), (TRAINING_TENSORS, training_tensors)):
            writers = choose_writers(ranks.gather([piece for pieces, _ in held for piece in pieces]))
            self._own_pieces |= {piece for piece, rank in writers.items() if rank == ranks.index}
            self._file_names[file] = file_of_rank(file, ranks.index) if any(writers.values()) else file
        self._is_divided = any(file != name for file, name in self._file_names.items())
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._work: Future[Any] | None = None
        self._stages: Generator[Future[Any], None, None] | None = None
        if self._is_divided:
            self._check_the_folder_is_shared()

    def share_of(self, held: Iterable[Held]) -> dict[str, Values]:
        """The pieces that this rank writes, by their keys."""
        share: dict[str, Values] = {}
        for pieces, local in held:
            start = 0
            for piece in pieces:
                shape = shape_of(piece.region)
                if piece in self._own_pieces:
                    values = _OnDevice(local, start, shape)
                    # Training goes on while a background save writes, so that must not share the weights' memory.
                    share[piece.key] = np.asarray(values).copy() if self._options.async_save else values
                start += math.prod(shape)
        return share

    def save(self, snapshot: Snapshot, names: Sequence[str]) -> None:
        """Save under each name in turn. With async_save this returns at once, and `poll` and `wait` finish it."""
        if self._is_divided:
            self._stages = self._save_together(snapshot, names)
            self._work = next(self._stages)
        elif self._ranks.is_first:
            self._work = self._start(partial(self._save_alone, snapshot, names))
        if not self._options.async_save:
            self.wait()

    def poll(self) -> None:
        """Take a background save as far as it can go without waiting. Raises UserError if it has failed."""
        while self._work and all(self._ranks.gather(self._work.done()) if self._stages else [self._work.done()]):
            self._finish_stage()

    def wait(self) -> None:
        while self._work:
            self._finish_stage()

    def close(self) -> None:
        """A save that still needs the other ranks is given up: the job may be ending because one of them has."""
        self._thread.shutdown()
        if self._stages and self._work:
            self._stages.close()
            logger.warning("A background save was not finished, and is discarded. Earlier checkpoints are intact.")

    def _start(self, work: Callable[[], T]) -> Future[T]:
        if self._options.async_save:
            return self._thread.submit(work)
        done: Future[T] = Future()
        done.set_result(work())
        return done

    def _finish_stage(self) -> None:
        assert self._work
        work, self._work = self._work, None
        work.result()
        if self._stages:
            self._work = next(self._stages, None)

    def _save_alone(self, snapshot: Snapshot, names: Sequence[str]) -> None:
        for name in names:
            self._store.save(snapshot, name)
            self._log_saved(snapshot, name)
        self._after_saving(snapshot)

    def _save_together(self, snapshot: Snapshot, names: Sequence[str]) -> Generator[Future[Any], None, None]:
        """Yields the work that it has to wait for. Only the main thread may talk to the other ranks."""
        is_first = self._ranks.is_first
        for name in names:
            folder = self._make_partial_folder(name)
            try:
                writing = self._start(partial(_attempt, self._write_own_files, snapshot, folder))
                yield writing
                files = {file: entry for own in self._gather(name, writing.result()) for file, entry in own.items()}
                self._gather(name, _attempt(self._publish, snapshot, folder, files, name) if is_first else None)
            finally:
                if is_first:
                    shutil.rmtree(folder, ignore_errors=True)
            self._log_saved(snapshot, name)
        if is_first:
            self._after_saving(snapshot)

    def _make_partial_folder(self, name: str) -> Path:
        folder = self._store.partial_folder(name)
        outcome = _attempt(folder.mkdir) if self._ranks.is_first else None
        name_on_rank_0: str = self._gather(name, outcome or folder.name)[0]
        return self._store.root / name_on_rank_0

    def _write_own_files(self, snapshot: Snapshot, folder: Path) -> dict[str, FileEntry]:
        tensors = {WEIGHTS: snapshot.weights, TRAINING_TENSORS: snapshot.training_tensors}
        return {
            name: write_tensor_file(folder / name, tensors[file])
            for file, name in self._file_names.items()
            if tensors[file]
        }

    def _publish(self, snapshot: Snapshot, folder: Path, files: Mapping[str, FileEntry], name: str) -> None:
        finish_snapshot(snapshot, folder, files)
        self._store.publish(folder, name, snapshot.is_healthy)

    def _gather(self, name: str, outcome: Any) -> list[Any]:
        """Every rank's outcome of `_attempt`. If one has failed, all raise the same error."""
        outcomes = self._ranks.gather(outcome)
        for rank, found in enumerate(outcomes):
            if isinstance(found, OSError):
                raise self._store.cannot_save(name, f"{found.strerror or found} on rank {rank}")
        return outcomes

    def _check_the_folder_is_shared(self) -> None:
        folder = self._make_partial_folder(LATEST)
        sees_it = self._ranks.gather(folder.is_dir())
        if self._ranks.is_first:
            folder.rmdir()
        if blind := [str(rank) for rank, sees in enumerate(sees_it) if not sees]:
            raise UserError(
                f"save_path: {self._store.root} is not the same folder for rank 0 and for rank {some_of(blind)}. "
                "Each rank writes its own part of a checkpoint, so name a folder that all the machines share."
            )

    def _log_saved(self, snapshot: Snapshot, name: str) -> None:
        logger.info(f"Saved {self._store.root / name} at step {snapshot.step}.")

    def _after_saving(self, snapshot: Snapshot) -> None:
        if not snapshot.is_healthy:
            logger.warning(
                f"Step {snapshot.step} is marked as unhealthy: its loss is not finite, or its embeddings' gradient "
                "norm is above embedding_local_norm_threshold."
            )
        if self._options.keep_checkpoint_max:
            self._store.rotate(self._options.keep_checkpoint_max, 60 * self._options.keep_checkpoint_per_n_minutes)


class _OnDevice:
    """A run of a tensor's elements. It leaves a GPU only when it is needed, and on a CPU it is never copied."""

    def __init__(self, tensor: Tensor, start: int, shape: tuple[int, ...]) -> None:
        self._tensor, self._start, self.shape = tensor, start, shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        flat = np.ascontiguousarray(np.from_dlpack(self._tensor.detach().cpu()), np.float32).reshape(-1)
        values = flat[self._start : self._start + math.prod(self.shape)].reshape(self.shape)
        return values.copy() if copy else values


def _attempt(work: Callable[..., T], *arguments: Any) -> T | OSError:
    """A failure is returned and not raised, so that the other ranks can be told of it."""
    try:
        return work(*arguments)
    except OSError as error:
        return error
