"""Choosing the weights of ranking_score."""

import logging
import math
from dataclasses import dataclass

from knover.common.errors import UserError, counted
from knover.config.schema import option
from knover.config.score_weights import SCORES, format_weights
from knover.planning.job_spec import JobSpec
from knover.planning.plan import ToolPlan

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FitRankingOptions:
    """Fitting the weights of ranking_score"""

    evaluation_path: str = option(
        "",
        "The save_path of an evaluation on validation data, with generation_metrics=true and several candidates a row.",
        required=True,
        is_input_path=True,
    )


def run(plan: ToolPlan) -> None:
    from knover.evaluation.ranking_fit import FOLDS, fit_weights, held_out_choices, shared_scores
    from knover.evaluation.runs import open_evaluation
    from knover.evaluation.tables import choices_table

    path = plan.options.of(FitRankingOptions).evaluation_path
    rows = [row for row in open_evaluation("evaluation_path", path) if len(row.candidates) > 1]
    if not rows:
        raise UserError(
            f"evaluation_path: {path} has no row with several candidates. "
            "Evaluate with generation_metrics=true and num_samples=10, or with Plato."
        )
    if not all(math.isfinite(item.get(name, 0)) for row in rows for item in row.candidates for name in SCORES):
        raise UserError(f"evaluation_path: some scores in {path} are not finite. Evaluate an earlier checkpoint.")
    if (dialogues := len({row.dialogue for row in rows})) < FOLDS:
        raise UserError(f"evaluation_path: {path} has {counted(dialogues, 'dialogue')}. Evaluate at least {FOLDS}.")
    if not rows[0].similarities:
        logger.warning("The weights are fitted to word overlap, which sees little. Evaluate with similarity_model.")
    names = shared_scores(rows)
    caption = f"{counted(len(rows), 'row')}. Each row is judged with weights that were fitted on other dialogues."
    print(choices_table("Does a mix of scores choose better?", caption, held_out_choices(rows, names)))
    print(f"ranking_score='{format_weights(fit_weights(rows, names))}'")


SPEC = JobSpec(
    name="fit_ranking",
    summary="Fit the weights of ranking_score to the candidates of an evaluation, and print them.",
    run=run,
    options=(FitRankingOptions,),
)
