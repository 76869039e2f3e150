"""What planning knows of the preference tasks. They train the models of other tasks."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from knover.checkpoint.base import Checkpoint
from knover.checkpoint.opening import open_checkpoint
from knover.common.errors import Findings, UserError
from knover.config.jobs import SCORED_JOBS, TRAIN
from knover.config.model_config import ModelConfig
from knover.config.options import Options
from knover.tasks.generation import spec as generation
from knover.tasks.next_sentence import spec as next_sentence
from knover.tasks.preference.options import PreferenceOptions
from knover.tasks.spec import Evidence, Metric, ModelSpec

_PAIRS = "It needs a chosen and a rejected reply, or replies to one context with thumbs up and with thumbs down."


@dataclass(frozen=True, kw_only=True)
class PolicySpec(generation.GenerationSpec):
    """DPO and KTO train a generator, and compare it with a reference."""

    def derive_options(self, evidence: Evidence, findings: Findings) -> dict[str, Any]:
        derived = super().derive_options(evidence, findings)
        if not evidence.job.does(SCORED_JOBS):
            return derived
        derived["dropout"] = 0.0  # the reference runs without it, so it would be noise in every log-ratio
        if evidence.chosen.get("reference_params"):
            return derived | {"reference_checksum": _checksum(_open_reference(evidence.values))}
        if evidence.job.does(TRAIN) and not (evidence.resumes and evidence.values["reference_params"]):
            if not evidence.checkpoint:
                raise UserError(f"task={self.name} improves a trained model. Set init_params.")
            start = evidence.checkpoint
            derived |= {"reference_params": start.address, "reference_checksum": _checksum(start)}
        return derived

    def check(
        self, options: Options, checkpoint: Checkpoint | None, config: ModelConfig | None, findings: Findings
    ) -> None:
        super().check(options, checkpoint, config, findings)
        if not options.job.does(SCORED_JOBS):
            return
        if options.is_a("model", "Plato"):
            findings.problems.append(
                f"task={self.name} needs each reply's probability, which in Plato depends on a latent value. "
                "Use model=UnifiedTransformer, or train Plato's reranker with task=RewardModeling."
            )
        if options.step.train_on_inputs:
            findings.problems.append(f"task={self.name} learns from the rated replies only. Unset train_on_inputs.")

    def reference_checkpoint(self, options: Options, checkpoint: Checkpoint | None) -> Checkpoint | None:
        own = options.of(PreferenceOptions)
        if not (own.reference_params and options.job.does(SCORED_JOBS)):
            return None
        reference = _open_reference({name: options[name] for name in ("reference_params", "lora_base")})
        if own.reference_checksum and own.reference_checksum != _checksum(reference):
            raise UserError(
                f"{reference} no longer has the weights that were the reference of {checkpoint}. "
                "Set reference_params to those, or to this folder if its new weights are to be the reference."
            )
        trains_only_adapters = options.job.does(TRAIN) and options.lora.lora_rank > 0
        if checkpoint and trains_only_adapters and not options.lora.lora_modules_to_save:
            is_the_base = reference.fingerprint() == [checkpoint.reference().revision]
            if is_the_base:  # the task switches the adapters off, and needs no second model
                return None
        return reference


def _open_reference(values: Mapping[str, Any]) -> Checkpoint:
    return open_checkpoint("reference_params", values["reference_params"], values["lora_base"])


def _checksum(checkpoint: Checkpoint) -> str:
    return hashlib.sha256(" ".join(checkpoint.fingerprint()).encode()).hexdigest()


@dataclass(frozen=True, kw_only=True)
class RewardSpec(next_sentence.NextSentenceSpec):
    def derive_options(self, evidence: Evidence, findings: Findings) -> dict[str, Any]:
        return super().derive_options(evidence, findings) | {"use_mlm": False}

    def check(
        self, options: Options, checkpoint: Checkpoint | None, config: ModelConfig | None, findings: Findings
    ) -> None:
        for name in ("mix_negative_sample", "num_negatives", "negative_kinds", "group_loss", "ranking_metrics"):
            if options.is_given(name):
                findings.notes.append(f"{name} does not apply: a reward model uses only the pairs of its data.")


_OF_A_GENERATOR: dict[str, Any] = {
    "bases": (generation.TASK.name,),
    "options": PreferenceOptions,
    "generated_fields": generation.TASK.generated_fields,
    "scored_fields": generation.TASK.scored_fields,
    "uses_labels": True,
    "imports_paddle": True,
    "drops_metrics": ("acc",),
}
_REWARDS = (Metric("chosen_reward", "higher"), Metric("rejected_reward", "lower"))

TASKS = (
    PolicySpec(
        name="DPO",
        implementation="knover.tasks.preference.dpo:DPO",
        needs_preferences=_PAIRS,
        metrics=(Metric("dpo_loss", "lower"), Metric("reward_acc", "higher"), Metric("pair_acc", "higher"), *_REWARDS),
        **_OF_A_GENERATOR,
    ),
    PolicySpec(
        name="KTO",
        implementation="knover.tasks.preference.kto:KTO",
        needs_preferences="It needs replies with thumbs up or down (a label), or a chosen and a rejected reply.",
        metrics=(Metric("kto_loss", "lower"), Metric("kl"), *_REWARDS),
        **_OF_A_GENERATOR,
    ),
    RewardSpec(
        name="RewardModeling",
        implementation="knover.tasks.preference.reward:RewardModeling",
        bases=(next_sentence.TASK.name,),
        options=PreferenceOptions,
        scored_fields=next_sentence.TASK.scored_fields,
        uses_labels=True,
        imports_paddle=True,
        needs_preferences=_PAIRS,
        drops_metrics=("nsp_loss", "nsp_acc"),
        metrics=(Metric("reward_loss", "lower"), Metric("pair_acc", "higher")),
    ),
)

MODELS: tuple[ModelSpec, ...] = ()
