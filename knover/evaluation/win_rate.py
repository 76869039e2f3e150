"""How often one model's replies are preferred to another's, whoever judges them."""

from collections.abc import Sequence

from knover.evaluation.statistics import Estimate
from knover.evaluation.tables import Table, with_interval


def win_rate_table(title: str, caption: str, name: str, points: Sequence[float], win_rate: Estimate) -> Table:
    """`points` has what the model `name` scored in each comparison: above 0.5 is a win, and below it a loss."""
    wins, losses = sum(value > 0.5 for value in points), sum(value < 0.5 for value in points)
    verdict = "no clear difference"
    if win_rate.low > 0.5:
        verdict = "better"
    elif win_rate.high < 0.5:
        verdict = "worse"
    counts = [f"{count:,}" for count in (wins, len(points) - wins - losses, losses)]
    header = ["metric", "value", "wins", "ties", "losses", f"{name} is"]
    return Table(title, caption, header, [["win_rate", with_interval(win_rate), *counts, verdict]])
