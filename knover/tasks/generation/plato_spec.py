"""What planning knows of Plato's latent values."""

from typing import Any

from knover.checkpoint.base import Checkpoint
from knover.common.errors import Findings
from knover.config.jobs import SCORED_JOBS, TRAIN
from knover.config.model_config import ModelConfig
from knover.config.options import Options
from knover.models.options import PlatoOptions
from knover.tasks.spec import Evidence, ModelSpec

_USUAL_LATENTS = 8


class PlatoSpec(ModelSpec):
    def derive_options(self, evidence: Evidence) -> dict[str, Any]:
        """A Plato checkpoint has recorded all of these, and a new stage keeps those that it does not set."""
        derived: dict[str, Any] = {}
        if evidence.is_chat_model:
            derived["last_turn_only"] = True  # each reply needs a row of its own, for its own latent value
        if not (evidence.checkpoint and self.is_trained_in(evidence.checkpoint)):
            if evidence.is_chat_model:
                derived |= {"latent_position": "reply", "latent_type_size": _USUAL_LATENTS}
            if evidence.chosen.get("latent_position", derived.get("latent_position")) == "reply":
                derived["latent_assignment"] = "clusters"
            if evidence.chosen.get("latent_assignment", derived.get("latent_assignment")) == "clusters":
                derived["use_bow"] = False
        elif evidence.chosen.get("latent_assignment") == "clusters" and not evidence.resumes:
            derived["use_bow"] = False
        return derived

    def uses_mask(self, options: Options) -> bool:
        plato = options.of(PlatoOptions)
        return plato.latent_assignment == "recognition" or plato.use_nsp

    def check(
        self, options: Options, checkpoint: Checkpoint | None, config: ModelConfig | None, findings: Findings
    ) -> None:
        if not options.job.does(SCORED_JOBS):
            return
        plato = options.of(PlatoOptions)
        if checkpoint and self.is_trained_in(checkpoint) and not options.job.does(TRAIN):
            for name in ("latent_position", "latent_assignment"):
                trained_with = checkpoint.options.get(name, getattr(PlatoOptions, name))
                if options[name] != trained_with:
                    findings.problems.append(f"{checkpoint} was trained with {name}={trained_with}. Unset {name}.")
        if plato.latent_assignment == "clusters" and plato.use_entropy:
            findings.problems.append("use_entropy has no effect on clusters, which are fixed. Set use_entropy=false.")
        if plato.latent_position == "reply" and plato.use_bow and config and not config.head_transform:
            findings.problems.append(
                "With latent_position=reply and no head_transform, use_bow would ask one output for both the reply's "
                "first token and all its tokens. Set use_bow=false."
            )
        is_chat_model = options.is_a("tokenizer", "HuggingFaceTokenizer")
        if is_chat_model and (plato.latent_position, plato.latent_assignment) != ("reply", "clusters"):
            findings.problems.append(
                "From a chat model, Plato needs latent_position=reply and latent_assignment=clusters. Unset both."
            )
        if (
            is_chat_model
            and options.job.does(TRAIN)
            and (options.step.train_on_inputs or not options["last_turn_only"])
        ):
            findings.problems.append(
                "Plato learns each reply in a row of its own. Unset last_turn_only and train_on_inputs."
            )
