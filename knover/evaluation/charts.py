"""Training curves, as the coordinates of an SVG."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from knover.data.batching import spread
from knover.evaluation.runs import Run

WIDTH, HEIGHT = 360, 170
_CHARTED = ("lm_loss", "nsp_loss", "nsp_acc", "bow_loss", "mlm_loss", "lr")
_MOST_POINTS = 400


class Line(NamedTuple):
    run: int
    split: str
    points: list[tuple[float, float]]


class Chart(NamedTuple):
    metric: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def charts(runs: Sequence[Run]) -> list[Chart]:
    found = ((metric, _lines(runs, metric)) for metric in _CHARTED)
    return [_chart(metric, lines) for metric, lines in found if lines]


def _lines(runs: Sequence[Run], metric: str) -> list[Line]:
    points: dict[tuple[int, str], list[tuple[float, float]]] = {}
    for number, run in enumerate(runs):
        for entry in run.curves:
            if isinstance(value := entry.get(metric), int | float) and math.isfinite(value):
                points.setdefault((number, entry["split"]), []).append((entry["step"], value))
    return [Line(*key, [*spread(own[:-1], _MOST_POINTS), own[-1]]) for key, own in points.items()]


def _chart(metric: str, lines: Sequence[Line]) -> Chart:
    xs, ys = map(_ticks, zip(*(point for line in lines for point in line.points), strict=True))

    def across(step: float) -> float:
        return round(WIDTH * (step - xs[0]) / (xs[-1] - xs[0]), 1)

    def down(value: float) -> float:
        return round(HEIGHT * (ys[-1] - value) / (ys[-1] - ys[0]), 1)

    return Chart(
        metric,
        [line._replace(points=[(across(step), down(value)) for step, value in line.points]) for line in lines],
        [(across(tick), f"{tick:,g}") for tick in xs],
        [(down(tick), f"{tick:g}") for tick in ys],
    )


def _ticks(values: Sequence[float]) -> list[float]:
    """A few round numbers that enclose the values."""
    low, high = min(values), max(values)
    rough = (high - low or abs(high) or 1) / 5
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]
