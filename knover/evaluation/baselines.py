"""Trivial replies and a person's reply, measured like the model's. They show what a metric can and cannot see."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from knover.common.seeds import derive_seed
from knover.evaluation.classification import has_labels, majority_statistics
from knover.evaluation.metrics import FAMILIES, Estimates, Statistics, estimate_each, of_texts, without_references
from knover.evaluation.rows import Row
from knover.evaluation.statistics import Estimate, difference, mean
from knover.evaluation.text_metrics import overlap, unspaced_language

GENERIC_REPLIES = {
    None: "I'm not sure. What do you think I should do about it?",
    "zh": "我不太清楚，你知道这个是什么吗？",
    "ja": "よくわかりません。どうしたらいいと思いますか？",
    "th": "ไม่แน่ใจ คุณคิดว่าฉันควรทำอย่างไรดี",
}
PERSON = "references"
"""The baseline in which a row's first reference is the reply, and is scored against the others."""


class Lead(NamedTuple):
    """By how much replies score above the trivial ones on one metric."""

    model_over_generic: Estimate
    model_over_random: Estimate
    person_over_generic: Estimate | None
    person_over_random: Estimate | None
    person_over_model: Estimate | None

    @property
    def puts_person_first(self) -> bool | None:
        """None unless the rows have several references."""
        leads = (self.person_over_generic, self.person_over_random, self.person_over_model)
        return all(lead.low > 0 for lead in leads if lead) if all(leads) else None


def from_other_dialogues(rows: Sequence[Row], seed: object) -> list[int]:
    """For each row, the index of one from another dialogue, if there is another."""
    order = sorted(range(len(rows)), key=lambda index: (derive_seed(seed, rows[index].dialogue), index))
    sizes = Counter(row.dialogue for row in rows)
    shift = max(sizes.values()) if len(sizes) > 1 else 1
    partners = {index: order[(place + shift) % len(rows)] for place, index in enumerate(order)}
    return [partners[index] for index in range(len(rows))]


def trivial_replies(rows: Sequence[Row]) -> dict[str, list[str]]:
    """For each kind of trivial reply, one for each row."""
    references = [row.reference for row in rows]
    return {
        "generic_reply": [GENERIC_REPLIES[unspaced_language(references)]] * len(rows),
        "random_reference": [references[index] for index in from_other_dialogues(rows, "baseline")],
    }


def baselines(rows: Sequence[Row]) -> dict[str, Estimates]:
    """The metrics of trivial answers to the same rows, by the name of each baseline."""
    if labelled := list(filter(has_labels, rows)):
        return {"majority_label": estimate_each(labelled, majority_statistics(labelled))}
    rows = list(filter(FAMILIES["generation"].has, rows))
    if not rows:
        return {}
    statistics = {
        name: of_texts(rows, texts) | _similarity(rows, name) for name, texts in trivial_replies(rows).items()
    }
    statistics[PERSON] = without_references(rows, [row.reference for row in rows]) | _of_the_person(rows)
    if rows[0].overlaps:
        statistics[PERSON]["copied_rate"] = mean(row.overlaps["reference"] for row in rows)
    return {name: estimate_each(rows, found) for name, found in statistics.items()}


def leads(rows: Sequence[Row]) -> dict[str, Lead]:
    """For each metric that compares a reply with its references."""
    rows = list(filter(FAMILIES["generation"].has, rows))
    if not rows:
        return {}
    references = [row.references for row in rows]
    model = overlap([row.response or "" for row in rows], references) | _similarity(rows, "response")
    generic, random = (
        overlap(texts, references) | _similarity(rows, name) for name, texts in trivial_replies(rows).items()
    )
    person = _of_the_person(rows)

    def lead(ahead: Statistics, behind: Statistics) -> Estimates:
        return estimate_each(rows, {name: difference(behind[name], ahead[name]) for name in ahead})

    over_generic, over_random = lead(model, generic), lead(model, random)
    of_person = [lead(person, other) for other in (generic, random, model)]
    return {
        name: Lead(over_generic[name], over_random[name], *(found.get(name) for found in of_person)) for name in model
    }


def _of_the_person(rows: Sequence[Row]) -> Statistics:
    if not all(row.other_references for row in rows):
        return {}
    found = overlap([row.reference for row in rows], [row.other_references for row in rows])
    return found | _similarity(rows, PERSON)


def _similarity(rows: Sequence[Row], whose: str) -> Statistics:
    if not all(whose in row.similarities for row in rows):
        return {}
    return {"similarity": mean(row.similarities[whose] for row in rows)}
