"""What planning knows of Diamante and its task."""

from typing import Any

from knover.common.errors import Findings
from knover.config.options import Options
from knover.tasks.generation import spec as generation
from knover.tasks.spec import Evidence, Metric, ModelSpec

ROWS_OF_A_TRIPLE = 3
GAPS = ("human_bot_gap", "human_random_gap", "bot_random_gap")


class RankedGenerationSpec(generation.GenerationSpec):
    def derive_options(self, evidence: Evidence, findings: Findings) -> dict[str, Any]:
        derived = super().derive_options(evidence, findings)
        for name in ("neg_pool_size", "sort_pool_size"):  # a pool must not end inside a triple
            derived[name] = evidence.values[name] // ROWS_OF_A_TRIPLE * ROWS_OF_A_TRIPLE
        return derived

    def output_fields(self, options: Options) -> list[str]:
        fields = super().output_fields(options)
        return fields if self.generates(options) else [*fields, "ranking_score"]


TASK = RankedGenerationSpec(
    name="RankedGeneration",
    implementation="knover.tasks.diamante.task:RankedGeneration",
    bases=(generation.TASK.name,),
    generated_fields=generation.TASK.generated_fields,
    scored_fields=generation.TASK.scored_fields,
    uses_labels=True,
    needs_preferences="It needs rows in threes with the labels 1, 0, 0, or a chosen and a rejected reply. "
    "To use plain dialogues, set model=UnifiedTransformer.",
)

TASKS = (TASK,)

MODELS = (
    ModelSpec(
        name="Diamante",
        implementation="knover.tasks.diamante.model:Diamante",
        task=TASK.name,
        record_styles=("knover", "chat"),
        own_weight="ranking_head.weight",
        is_one_pass=True,
        trained_beside_lora=("ranking_head.",),
        metrics=(
            *(Metric(name, "lower") for name in ("lm_loss", "ppl", "ranking_loss")),
            *(Metric(name, "higher") for name in ("acc", "score_gap", *GAPS)),
        ),
    ),
)
