"""The value of ranking_score: one of a candidate's scores, or a weighted sum such as nsp_score + 0.3*decode_score."""

import re
from collections.abc import Mapping

from knover.common.errors import did_you_mean, excerpt

SCORES = ("decode_score", "nsp_score", "consensus_score", "ranking_score", "length")

_TERM = re.compile(r"([+-]?)(?:([0-9]{1,9}\.?[0-9]*|\.[0-9]+)\*)?([a-z_]+)")


def parse_weights(text: str) -> dict[str, float]:
    """Each score's weight. A ValueError says what was expected."""
    compact = "".join(text.split())
    terms = list(_TERM.finditer(compact))
    if not terms or "".join(term[0] for term in terms) != compact or not all(term[1] for term in terms[1:]):
        raise ValueError(f"expected a score, or a sum such as 'nsp_score + 0.3*decode_score', found {excerpt(text)}.")
    weights: dict[str, float] = {}
    for sign, number, name in (term.groups() for term in terms):
        if name not in SCORES:
            raise ValueError(f"expected one of {', '.join(SCORES)}, found {excerpt(name)}.{did_you_mean(name, SCORES)}")
        weights[name] = weights.get(name, 0.0) + float(sign + (number or "1"))
    return weights


def format_weights(weights: Mapping[str, float]) -> str:
    """A value of ranking_score, without spaces so that a shell takes it as one word."""
    terms = [f"{weight:+.4f}".rstrip("0").rstrip(".") + f"*{name}" for name, weight in weights.items() if weight]
    return "".join(terms).removeprefix("+").replace("+1*", "+").replace("-1*", "-").removeprefix("1*")
