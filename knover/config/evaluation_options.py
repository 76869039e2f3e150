"""Options that say what is measured, and of which runs."""

from dataclasses import dataclass

from knover.config.schema import COMPARE, EVALUATE, REPORT, SCORE_REPLIES, option

_GENERATOR = {"task": "DialogGeneration"}


@dataclass(frozen=True)
class EvaluationOptions:
    """Evaluation"""

    JOBS = EVALUATE

    generation_metrics: bool = option(
        False, "Also write replies, with the decoding and ranking options, and score them.", when=_GENERATOR
    )
    context_ablation: bool = option(
        False,
        "Also score the replies with their history dropped, shuffled or swapped, and without knowledge.",
        when=_GENERATOR,
    )
    marginal_likelihood: bool = option(
        False, "Also score the replies under each latent value, which does not flatter Plato.", when={"model": "Plato"}
    )
    ranking_metrics: bool = option(
        True, "Rank each reply among nine from other rows.", when={"task": "NextSentencePrediction"}
    )
    probe_rows: int = option(0, "Do those four on only this many rows, the same in every run. 0: all.", at_least=0)
    overlap_with: str = option(
        "", "The training data, to look for the evaluated dialogues and replies in.", jobs=EVALUATE | SCORE_REPLIES
    )
    replies_file: str = option(
        "",
        "A line for each row of eval_file, with the fields of output_name, such as an inference_output.txt.",
        jobs=SCORE_REPLIES,
        required=True,
        is_input_path=True,
    )
    runs: str = option(
        "",
        "The save_path of each run, as comma-separated [name:]folder. The others are compared with the first.",
        jobs=COMPARE | REPORT,
        required=True,
    )
    report_file: str = option("report.html", "The page to write.", jobs=REPORT)
