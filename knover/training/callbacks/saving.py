"""When to save, and what."""

import logging
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
from paddle import Tensor

from knover.checkpoint.base import OPTIMIZER_SLOTS, Array, Reference
from knover.checkpoint.native import NativeCheckpoint, Snapshot
from knover.checkpoint.store import BEST, LATEST, CheckpointStore, step_name
from knover.common.errors import UserError
from knover.training.step import StepResult
from knover.training.trainer import Callback, Trainer

logger = logging.getLogger(__name__)

_EMBEDDINGS = "transformer.embeddings.token.weight"


class Saving(Callback):
    """Comes after Validation, so that a checkpoint knows the result of its own step."""

    def __init__(self, trainer: Trainer, store: CheckpointStore, base: Reference | None) -> None:
        super().__init__(trainer)
        self._base = base
        self._store = store
        self._ranks = trainer.task.ranks
        self._due: list[str] = []
        self._last_timed_save = time.monotonic()
        self._latest_holds: tuple[int, int | None] | None = None
        self._has_small_gradient = True
        self._owns_best = False
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None

    def on_start(self, resources: ExitStack) -> None:
        resources.enter_context(self._writer)
        if self.state.best_step is not None and BEST not in self._due and not (self._store.root / BEST).exists():
            logger.info(
                f"best is written here only if it beats step {self.state.best_step} of the run that is resumed."
            )
        self._save_what_is_due()

    def after_validation(self) -> None:
        # `best` goes first: the other checkpoints of this step record that it exists.
        if self.state.best_step == self.state.step and not self._ranks.broadcast(self._is_beaten_on_disk()):
            if self._ranks.is_first and not self._owns_best:
                self._store.set_aside_best(self.state.step)
            self._owns_best = True
            self._due.append(BEST)
        if not (self.options.saving.save_steps or self.options.saving.save_checkpoint_seconds):
            self._due.append(LATEST)

    def _is_beaten_on_disk(self) -> bool:
        """Whether save_path has a better `best`, as it may when a run is resumed from an earlier step."""
        try:
            stored = NativeCheckpoint(self._store.root / BEST).training_state()
        except UserError:
            return False
        is_comparable = (stored["best_of"], stored.get("best_on")) == (self.state.best_of, self.state.best_on)
        return is_comparable and self.state.beats(stored["best_metric"], self.state.best_metric)

    def after_step(self, result: StepResult) -> None:
        options = self.options.saving
        if options.use_checkpoint_health_monitor:
            # Under LoRA the embeddings have no gradient, so the global norm is used.
            self._has_small_gradient = (
                result.grad_norms.get(_EMBEDDINGS, result.global_norm) <= options.embedding_local_norm_threshold
            )
        if options.save_checkpoint_seconds:
            is_due = self._ranks.broadcast(time.monotonic() - self._last_timed_save >= options.save_checkpoint_seconds)
        else:
            is_due = options.save_steps > 0 and self.state.step % options.save_steps == 0
        if is_due:
            self._due.append(step_name(self.state.step))
        self._save_what_is_due()
        if is_due:
            self._last_timed_save = time.monotonic()

    def on_end(self) -> None:
        has_learnt = self.state.step > self.state.schedule_origin
        latest_is_current = self._latest_holds == (self.state.step, self.state.validated_step)
        if has_learnt and not latest_is_current and LATEST not in self._due:
            self._due.append(LATEST)
        self._save_what_is_due()
        self._wait()

    def _save_what_is_due(self) -> None:
        names, self._due = self._due, []
        if names or (self._writing and self._writing.done()):
            self._wait()  # so that at most one copy is in memory, and a failure is not missed
        if not names:
            return
        if LATEST in names:
            self._latest_holds = self.state.step, self.state.validated_step
        self._ranks.barrier()
        snapshot = self._snapshot()
        if self._ranks.is_first and self.options.saving.async_save:
            self._writing = self._writer.submit(self._write, snapshot, names)
        elif self._ranks.is_first:
            self._write(snapshot, names)

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _snapshot(self) -> Snapshot:
        task, optimizer, average = self.trainer.task, self.trainer.stepper.optimizer, self.trainer.stepper.average
        weights = self._gather((average.weights if average else optimizer.parameters).items())
        if not all(np.isfinite(weight).all() for weight in weights.values()):
            raise UserError(
                f"Stopped at step {self.state.step}: the weights are not finite, and were not saved. "
                "Lower learning_rate, and resume from the last checkpoint."
            )
        resumable = not self.options.saving.weights_only
        tensors: dict[str, Array] = {}
        if resumable:
            for slot in OPTIMIZER_SLOTS:
                tensors |= self._gather(optimizer.slots(slot), f"{slot}/", is_scalar=not slot.startswith("moment"))
            if average:  # the checkpoint's weights are the average, and training goes on from these
                tensors |= self._gather(optimizer.parameters.items(), "weight/")
        is_healthy = self._has_small_gradient and self.state.validation_is_finite and not self.state.nonfinite_in_a_row
        return Snapshot(
            self.options.recorded(),
            task.model.config.to_json(),
            task.tokenizer.files,
            weights,
            step=self.state.step,
            saved_at=time.time(),
            is_healthy=is_healthy,
            base=self._base,
            base_quantization=self.options.weights.quantization,
            training_state=self.state.to_json() if resumable else None,
            training_tensors=tensors,
        )

    def _write(self, snapshot: Snapshot, names: list[str]) -> None:
        options = self.options.saving
        for name in names:
            self._store.save(snapshot, name)
            logger.info(f"Saved {self._store.root / name} at step {snapshot.step}.")
        if not snapshot.is_healthy:
            logger.warning(
                f"Step {snapshot.step} is marked as unhealthy: its loss is not finite, or its embeddings' gradient "
                "norm is above embedding_local_norm_threshold."
            )
        if options.keep_checkpoint_max:
            self._store.rotate(options.keep_checkpoint_max, 60 * options.keep_checkpoint_per_n_minutes)

    def _gather(
        self, tensors: Iterable[tuple[str, Tensor]], prefix: str = "", is_scalar: bool = False
    ) -> dict[str, Array]:
        """Whole arrays of tensors that may be sharded. Every rank takes part, and only rank 0 keeps the result."""
        arrays = {}
        for name, local in tensors:
            array = local.numpy() if is_scalar else self.trainer.stepper.optimizer.gather(name, local)
            if self._ranks.is_first:
                # Training goes on while a background save writes, so that must not share the weights' memory.
                needs_copy = self.options.saving.async_save and local.place.is_cpu_place()
                arrays[prefix + name] = array.copy() if needs_copy else array
        return arrays
