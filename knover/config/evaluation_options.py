"""Options that say what is measured, and of which runs."""

from dataclasses import dataclass

from knover.config.jobs import EVALUATE
from knover.config.schema import option


@dataclass(frozen=True)
class EvaluationOptions:
    """Evaluation"""

    JOBS = EVALUATE

    probe_rows: int = option(
        0,
        "Limit generation_metrics, context_ablation, marginal_likelihood and ranking_metrics to this many rows, "
        "the same ones in every run. 0: all rows.",
        at_least=0,
    )
    similarity_model: str = option(
        "",
        "A sentence encoder that scores how near each reply's meaning is to its references, such as "
        "sentence-transformers/all-MiniLM-L6-v2. Choose one that took no part in training or ranking.",
        is_input_path=True,
    )
    overlap_with: str = option("", "The training data. The evaluation reports which of its rows are in it too.")
