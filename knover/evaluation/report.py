"""One HTML page about some runs. It has no scripts, and loads nothing."""

import dataclasses
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import jinja2

from knover import __version__
from knover.data.batching import spread
from knover.evaluation import charts
from knover.evaluation.explanations import conclusion, meanings_of
from knover.evaluation.provenance import settings_table, warnings_about
from knover.evaluation.questions import pair_rows
from knover.evaluation.rows import Row
from knover.evaluation.runs import Run
from knover.evaluation.summary import Summary
from knover.evaluation.tables import Table, comparison_tables, metrics_table, question_tables

_SAMPLE_REPLIES = 20
_SELF_CHATS = 3


class _Sample(NamedTuple):
    row: Row
    replies: list[str | None]


def comparisons(runs: Sequence[Run]) -> list[Table]:
    """Each run against the first one that it can be compared with."""
    tables = []
    for place, run in enumerate(runs):
        found = (comparison_tables((other.name, run.name), other.rows, run.rows) for other in runs[:place])
        tables += next(filter(None, found), [])
    return tables


def render(runs: Sequence[Run], judged: Sequence[Table] = ()) -> str:
    summaries = {run.name: Summary(run.rows) for run in runs if run.rows}
    by_data: dict[object, dict[str, Summary]] = {}
    for name, summary in summaries.items():
        if summary.metrics:  # only runs on the same rows belong in one table
            replied = tuple(row.data_id for row in summary.rows if row.response is not None)
            data = tuple((row.reference, row.true_label) for row in summary.rows)
            by_data.setdefault((data, "auc" in summary.metrics, replied), {})[name] = summary
    writers = [run for run in runs if any(row.response is not None for row in run.rows)]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))
    metrics, compared = list(map(metrics_table, by_data.values())), [*comparisons(runs), *judged]
    return template.render(
        conclusions=list(map(conclusion, compared)),
        warnings=[warning for run in runs for warning in warnings_about(run)],
        without_curves=[run.name for run in runs if not run.curves],
        settings=settings_table(runs),
        meanings=meanings_of([*metrics, *compared]),
        version=__version__,
        runs=runs,
        charts=charts.charts(runs),
        width=charts.WIDTH,
        height=charts.HEIGHT,
        metrics=metrics,
        comparisons=list(map(_with_verdict_second, compared)),
        details=[(name, summary, question_tables(summary)) for name, summary in summaries.items()],
        writers=writers,
        samples=_samples(writers),
        self_chats=[(run.name, run.self_chats[:_SELF_CHATS]) for run in runs if run.self_chats],
    )


def _with_verdict_second(comparison: Table) -> Table:
    """On a phone, the last column is out of sight."""
    header, *lines = ([line[0], line[-1], *line[1:-1]] for line in (comparison.header, *comparison.lines))
    return dataclasses.replace(comparison, header=header, lines=lines)


def _samples(runs: Sequence[Run]) -> list[_Sample]:
    if not runs:
        return []
    replied = [[row for row in run.rows if row.response is not None] for run in runs]
    replies = [{id(row): other.response for row, other in pair_rows(replied[0], rows)} for rows in replied]
    shared = [row for row in replied[0] if all(id(row) in found for found in replies)]
    return [
        _Sample(row, [found.get(id(row)) for found in replies]) for row in spread(shared or replied[0], _SAMPLE_REPLIES)
    ]
