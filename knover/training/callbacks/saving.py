"""When to save, and what."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from knover.checkpoint.base import OPTIMIZER_SLOTS, Reference
from knover.checkpoint.native import NativeCheckpoint, Snapshot
from knover.checkpoint.store import BEST, LATEST, CheckpointStore, step_name
from knover.common.errors import UserError
from knover.training.checkpoint_writer import CheckpointWriter, Held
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

    def on_start(self, resources: ExitStack) -> None:
        self._writer = CheckpointWriter(
            self._store, self._ranks, self.options.saving, self._weights(), self._training_tensors()
        )
        resources.callback(self._writer.close)
        if self.state.best_step is not None and BEST not in self._due and not (self._store.root / BEST).exists():
            logger.info(
                f"best is written here only if it beats step {self.state.best_step} of the run that is resumed."
            )
        self._save_what_is_due()

    def after_validation(self) -> None:
        # `best` goes first: the other checkpoints of this step record that it exists.
        is_best = self.state.best_step == self.state.step
        if is_best and not self._ranks.broadcast(self._ranks.is_first and self._is_beaten_on_disk()):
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
        self._writer.wait()

    def _save_what_is_due(self) -> None:
        names, self._due = self._due, []
        if not names:
            self._writer.poll()
            return
        self._writer.wait()  # so that at most one copy is in memory, and a failure is not missed
        if LATEST in names:
            self._latest_holds = self.state.step, self.state.validated_step
        self._writer.save(self._snapshot(), names)

    def _weights(self) -> Iterator[Held]:
        optimizer, average = self.trainer.stepper.optimizer, self.trainer.stepper.average
        for name, local in (average.weights if average else optimizer.parameters).items():
            yield [optimizer.weight_piece(name)], local

    def _training_tensors(self) -> Iterator[Held]:
        if self.options.saving.weights_only:
            return
        optimizer = self.trainer.stepper.optimizer
        for slot in OPTIMIZER_SLOTS:
            for pieces, local in optimizer.own_slots(slot):
                yield [piece._replace(name=f"{slot}/{piece.name}") for piece in pieces], local
        if self.trainer.stepper.average:  # the checkpoint's weights are the average, and training goes on from these
            for name, local in optimizer.parameters.items():
                yield [optimizer.weight_piece(name)._replace(name=f"weight/{name}")], local

    def _snapshot(self) -> Snapshot:
        """Its tensors are those that this rank writes."""
        task = self.trainer.task
        weights = self._writer.share_of(self._weights())
        if not all(self._ranks.gather(all(np.isfinite(weight).all() for weight in weights.values()))):
            raise UserError(
                f"Stopped at step {self.state.step}: the weights are not finite, and were not saved. "
                "Lower learning_rate, and resume from the last checkpoint."
            )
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
            training_state=None if self.options.saving.weights_only else self.state.to_json(),
            training_tensors=self._writer.share_of(self._training_tensors()),
        )
