"""Summaries and comparisons as tables, for the terminal and the report alike."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from knover.common.errors import counted, excerpt
from knover.common.plurals import counted_sentence
from knover.common.terminal import printable
from knover.evaluation.baselines import Lead
from knover.evaluation.leakage import without_overlap
from knover.evaluation.metrics import FAMILIES, LOWER_IS_BETTER, NEITHER_IS_BETTER, Estimates
from knover.evaluation.questions import Change, Changes, compare, pair_rows
from knover.evaluation.rows import Row
from knover.evaluation.statistics import Estimate
from knover.evaluation.summary import Summary

_ALTERATIONS = {
    "no_history": "no history",
    "last_turn_only": "the last turn only",
    "shuffled": "the turns shuffled",
    "swapped": "another dialogue's history",
    "no_knowledge": "no knowledge",
}


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    header: Sequence[str]
    lines: Sequence[Sequence[str]]
    has_long_cells: bool = False
    """Its cells are text that a page may wrap, and not figures."""

    def __str__(self) -> str:
        lines = [[" ".join(printable(cell).split()) for cell in line] for line in (self.header, *self.lines)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        body = ("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        return "\n".join([self.title, self.caption, *body, ""])


def figure(value: float, sign: str = "") -> str:
    return f"{value:{sign}.{3 if abs(value) < 10 else 1}f}" if math.isfinite(value) else "n/a"


def with_interval(estimate: Estimate | None, sign: str = "") -> str:
    if estimate is None:
        return ""
    if not math.isfinite(estimate.low):
        return figure(estimate.value, sign)
    return f"{figure(estimate.value, sign)} [{figure(estimate.low, sign)}, {figure(estimate.high, sign)}]"


def verdict(metric: str, change: Change) -> str:
    if not change.difference.excludes_zero:
        return "no clear difference"
    has_risen = change.difference.value > 0
    if metric in NEITHER_IS_BETTER:
        return "higher" if has_risen else "lower"
    return "worse" if has_risen == (metric in LOWER_IS_BETTER) else "better"


def metrics_table(summaries: Mapping[str, Summary]) -> Table:
    """A column for each run and each baseline. The runs must have evaluated the same rows."""
    first = next(iter(summaries.values()))
    with_replies = next((summary for summary in summaries.values() if summary.baselines), first)
    columns = [(name, summary.metrics) for name, summary in summaries.items()]
    columns += [(name.replace("_", " "), found) for name, found in with_replies.baselines.items()]
    counts = dict.fromkeys(
        f"{family.replace('_', ' ')} on {count:,}"
        for summary in summaries.values()
        for family, count in summary.rows_measured.items()
    )
    size = f"{counted(len(first.rows), 'row')} of {counted(first.dialogues, 'dialogue')}"
    caption = f"{size}; {', '.join(counts)}. Intervals are 95%."
    return _by_metric("Metrics", caption, columns)


def question_tables(summary: Summary) -> list[Table]:
    tables = [_leads_table(summary.leads)] if summary.leads else []
    if summary.has_overlap:
        counts = summary.overlap
        rows = len(summary.rows)
        caption = (
            f"The training data has an exchange from {counts['overlapping_dialogues']:,} of "
            f"{counted(summary.dialogues, 'dialogue')}, and the whole of {counts['repeated_dialogues']:,}. It has "
            f"{counts['repeated_rows'] / rows:.1%} of the rows, and the last exchange of "
            f"{counts['repeated_last_exchanges'] / rows:.1%}."
        )
        if "classification" in summary.rows_measured:  # its rows have no replies, and so no exchanges
            caption = f"The training data has the text of {counts['repeated_rows']:,} of {counted(rows, 'row')}."
        if "copied_replies" in counts:
            caption += f" {counted_sentence(counts['copied_replies'], 'replies repeat a training turn')}."
        columns = {"all": summary.metrics, "without overlap": summary.without_overlap, "overlap": summary.only_overlap}
        tables.append(_by_metric("Is the score leakage?", caption, list(columns.items())))
    if summary.context_use:
        lines = [
            [_ALTERATIONS[kind], figure(item.before), figure(item.after), with_interval(item.difference, "+")]
            for kind, item in summary.context_use.items()
        ]
        caption = "bits_per_byte of the same replies. It rises where the model uses what was taken away."
        tables.append(Table("Does it use its context?", caption, ["given", "intact", "altered", "change"], lines))
    if summary.selection:
        caption = "The same candidates, chosen in other ways. The oracle knows the reference."
        tables.append(choices_table("What does ranking buy?", caption, summary.selection))
    if summary.latent_values:
        lines = [
            [str(item.latent_id), f"{item.share_of_wins:.0%}", f"{item.length:.1f}", _quoted(item.typical_replies)]
            for item in summary.latent_values
        ]
        caption = "How often each value's reply is chosen, its mean length in words, and its commonest replies."
        header = ["latent_id", "chosen", "length", "typical replies"]
        tables.append(Table("What does each latent value say?", caption, header, lines, has_long_cells=True))
    if summary.confusions:
        lines = [
            [item.true_label, item.predicted_label, f"{item.rows:,}", f"{item.share:.0%}", excerpt(item.example)]
            for item in summary.confusions
        ]
        caption = "The commonest mistakes. The share is of the rows that have the true label."
        header = ["true label", "predicted", "rows", "share", "example"]
        tables.append(Table("Which labels does it confuse?", caption, header, lines, has_long_cells=True))
    return tables


def choices_table(title: str, caption: str, ways: Mapping[str, Changes]) -> Table:
    """A line for each way of choosing among candidates. The first metric is the one that they are judged by."""
    metrics = list(next(iter(ways.values())))
    lines = [
        [way, *(figure(item.after) for item in found.values()), with_interval(found[metrics[0]].difference, "+")]
        for way, found in ways.items()
    ]
    return Table(title, caption, ["chosen by", *metrics, f"{metrics[0]} against decode_score"], lines)


def _leads_table(leads: Mapping[str, Lead]) -> Table:
    header = ["metric", "over a generic reply", "over a random reference"]
    caption = "The model's lead over trivial replies to the same rows."
    has_person = any(lead.puts_person_first is not None for lead in leads.values())
    if has_person:
        header.append("a person is clearly first")
        caption += " Trust only a metric on which a person's reply is clearly ahead of all three."
    else:
        caption += " With several references in each row, this also shows which metrics put a person's reply first."
    lines = []
    for name, lead in leads.items():
        line = [name, with_interval(lead.model_over_generic, "+"), with_interval(lead.model_over_random, "+")]
        if has_person:
            line.append("yes" if lead.puts_person_first else "no")
        lines.append(line)
    return Table("Would a trivial reply do as well?", caption, header, lines)


def _quoted(texts: Sequence[str]) -> str:
    return ", ".join(map(excerpt, texts))


def comparison_tables(names: tuple[str, str], first: Sequence[Row], second: Sequence[Row]) -> list[Table]:
    """The second run against the first. Empty if they have no measured row in common."""
    pairs = pair_rows(first, second)
    clean = set(map(id, without_overlap([*first, *second])))
    subsets = {
        "": pairs,
        " that do not overlap the training data": [pair for pair in pairs if clean & {*map(id, pair)}],
    }
    tables = []
    for which, members in subsets.items():
        if (which and len(members) == len(pairs)) or not (found := compare(members)):
            continue
        lines = [
            [name, figure(item.before), figure(item.after), with_interval(item.difference, "+"), verdict(name, item)]
            for name, item in found.items()
        ]
        caption = f"A paired bootstrap over whole dialogues, on the {counted(len(members), 'row')} in common{which}."
        for name, family in FAMILIES.items():
            if 0 < (count := sum(all(map(family.has, pair)) for pair in members)) < len(members):
                caption += f" Both measured {name.replace('_', ' ')} on {count:,} of them."
        if "bits_per_byte" in found:
            caption += _likelihood_caveats(members)
            if first[0].has_latent != second[0].has_latent:
                lines = [[*line[:-1], "n/a"] if line[0] in ("ppl", "bits_per_byte") else line for line in lines]
        scope = ", on the rows without overlap" if which else ""
        header = ["metric", *names, "difference", f"{names[1]} is"]
        tables.append(Table(f"Is {names[1]} better than {names[0]}{scope}?", caption, header, lines))
    return tables


def _likelihood_caveats(pairs: Sequence[tuple[Row, Row]]) -> str:
    cut = sum((first.bytes, first.is_cut) != (second.bytes, second.is_cut) for first, second in pairs)
    lossy = sum(first.is_lossy != second.is_lossy for first, second in pairs)
    caveats = ""
    if pairs[0][0].has_latent != pairs[0][1].has_latent:
        caveats += " Plato has seen each reply, so its likelihood does not compare."
    if cut:
        caveats += f" Likelihood leaves out {counted(cut, 'reply', 'replies')} that the two cut differently."
    if lossy:
        caveats += f" One tokenizer loses text in {lossy:,} of the replies, which flatters its likelihood."
    return caveats


def describe(summary: Summary) -> str:
    tables = [metrics_table({"this model": summary})] if summary.metrics else []
    return "\n".join(map(str, [*tables, *question_tables(summary), *summary.notes]))


def _by_metric(title: str, caption: str, columns: Sequence[tuple[str, Estimates]]) -> Table:
    metrics = dict.fromkeys(metric for _, found in columns for metric in found)
    lines = [[metric, *(with_interval(found.get(metric)) for _, found in columns)] for metric in metrics]
    return Table(title, caption, ["metric", *(name for name, _ in columns)], lines)
