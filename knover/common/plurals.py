"""Sentences that begin with a count, which may be 1."""

import re

_SINGULAR_VERBS = {"are": "is", "were": "was", "have": "has", "do": "does", "go": "goes"}
_VERBS = "|".join([*_SINGULAR_VERBS, "answer", "get", "hold", "lose", "repeat", "stand"])


def counted_sentence(count: int, sentence: str) -> str:
    """Put the count before a sentence that is written in the plural, and make it singular if the count is 1.

    "replies have weight 0, and are left out" becomes "1 reply has weight 0, and is left out". The subject is the first
    word that ends in s. The verbs that change are the first after it, and any that follows ", and".
    """
    if count != 1:
        return f"{count:,} {sentence}"
    sentence = re.sub(r"(ies|s)\b", lambda ending: "y" if ending[0] == "ies" else "", sentence, count=1)
    # Not within quotes, which hold the user's own text.
    sentence = re.sub(rf"(?<= )({_VERBS})\b(?![\w ]*' )", _singular_verb, sentence, count=1)
    sentence = re.sub(rf"(?<=, and )({_VERBS})\b", _singular_verb, sentence)
    return "1 " + sentence.replace(" their ", " its ")


def _singular_verb(verb: re.Match[str]) -> str:
    return _SINGULAR_VERBS.get(verb[0], f"{verb[0]}s")
