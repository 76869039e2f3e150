"""Metrics of written replies. Words are those of data/words.py; BLEU and chrF are sacrebleu's."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from knover.data.words import is_unspaced, ngrams, unigram_f1, words
from knover.evaluation.statistics import Statistic, mean, ratio

MAX_WORDS = 100_000
"""Of a reply or a reference. ROUGE-L takes time and memory in proportion to the product of their lengths."""

_BLEU_TOKENIZERS = {None: "13a", "zh": "zh", "ja": "char", "th": "char"}  # zh leaves kana and Thai in one piece
_REPEATED_WORDS = 3
_REMEMBERED_PAIRS = 1 << 17


def unspaced_language(texts: Sequence[str]) -> str | None:
    """zh, ja or th if most words are in a script that is written without spaces; otherwise None."""
    found = [word[0] for text in texts[:1000] for word in words(text)]
    scripts = Counter(unicodedata.name(first, "").partition(" ")[0] for first in found if is_unspaced(first))
    if 2 * scripts.total() <= len(found):
        return None
    if 2 * scripts["THAI"] > scripts.total():
        return "th"
    return "ja" if 10 * (scripts["HIRAGANA"] + scripts["KATAKANA"]) > scripts.total() else "zh"


def overlap(replies: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, Statistic]:
    """Each reply has one or more references. F1 and ROUGE-L take the nearest, and sacrebleu has its own rules."""
    pairs = list(zip(replies, map(tuple, references), strict=True))
    metrics = _sacrebleu(unspaced_language([own[0] for own in references]))
    return {
        **{name: _sacrebleu_statistic(metric, pairs) for name, metric in metrics.items()},
        "f1": mean(best_f1(*pair) for pair in pairs),
        "rouge_l": mean(max(rouge_l(words(reply), words(text)) for text in own) for reply, own in pairs),
    }


def diversity(replies: Sequence[str]) -> dict[str, Statistic]:
    worded = list(map(words, replies))
    repeats = (len(set(found)) < len(found) for found in (ngrams(reply, _REPEATED_WORDS) for reply in worded))
    return {
        "distinct_1": _distinct(worded, 1),
        "distinct_2": _distinct(worded, 2),
        "length": mean(map(len, worded)),
        "repetition_rate": mean(repeats),
    }


def knowledge_f1(replies: Sequence[str], knowledge: Sequence[Sequence[str]]) -> Statistic:
    """The mean F1 of a reply against its knowledge, over the rows that have any."""
    scores = []
    last_items, known = None, Counter[str]()
    for reply, items in zip(replies, knowledge, strict=True):
        if items != last_items:  # the rows of a conversation share their knowledge, which may be long
            last_items, known = items, Counter(words(" ".join(items)))
        scores.append((unigram_f1(Counter(words(reply)), known), bool(items)))
    return ratio(scores)


def f1(reply: str, reference: str) -> float:
    return unigram_f1(Counter(words(reply)), Counter(words(reference)))


def best_f1(reply: str, references: Sequence[str]) -> float:
    return max(f1(reply, reference) for reference in references)


def rouge_l(reply: Sequence[str], reference: Sequence[str]) -> float:
    """The F1 of the longest common subsequence."""
    common = _common_subsequence_length(reply, reference)
    return 2 * common / (len(reply) + len(reference)) if common else 0.0


def _common_subsequence_length(first: Sequence[str], second: Sequence[str]) -> int:
    """The bit-parallel algorithm of Allison and Dix: one integer holds a whole row of the usual table."""
    shorter, longer = sorted((first, second), key=len)
    shared = set(longer)
    positions: dict[str, int] = {}  # bit i is set where the word is shorter[i]
    for index, word in enumerate(shorter):
        if word in shared:
            positions[word] = positions.get(word, 0) | 1 << index
    row = 0  # bit i is set where the subsequence grows at shorter[i]
    for word in longer:
        if word in positions:
            matches = row | positions[word]
            row = matches & (matches ^ (matches - (row << 1 | 1)))
    return row.bit_count()


def signatures(references: Sequence[Sequence[str]]) -> dict[str, str]:
    counts = {len(own) for own in references}
    metrics = _sacrebleu(unspaced_language([own[0] for own in references]))
    for metric in metrics.values():
        metric.num_refs = min(counts) if len(counts) == 1 else -1  # sacrebleu's mark for a varying number
    return {name: str(metric.get_signature()) for name, metric in metrics.items()}


def _distinct(replies: Sequence[Sequence[str]], size: int) -> Statistic:
    """Distinct-n as a sum over replies: each of the k replies that use an n-gram counts 1/k for it.

    Counting the n-grams of a bootstrap resample directly would give too low a value, since it repeats replies.
    """
    found = [ngrams(reply, size) for reply in replies]
    users = Counter(ngram for own in found for ngram in set(own))
    return ratio((sum(1 / users[ngram] for ngram in dict.fromkeys(own)), len(own)) for own in found)


@cache
def _sacrebleu(language: str | None) -> dict[str, Any]:
    from sacrebleu.metrics.bleu import BLEU  # slow to import, and most jobs never need it
    from sacrebleu.metrics.chrf import CHRF

    return {"bleu": BLEU(tokenize=_BLEU_TOKENIZERS[language], force=True), "chrf": CHRF()}


def _sacrebleu_statistic(metric: Any, pairs: Sequence[tuple[str, tuple[str, ...]]]) -> Statistic:
    """Corpus BLEU or chrF from each pair's counts, by the two methods that sacrebleu's own bootstrap uses."""
    addends = np.array([_counts(metric, *pair) for pair in pairs], np.float64)
    return Statistic(addends, lambda sums: float(metric._compute_score_from_stats(sums.astype(int).tolist()).score))


@lru_cache(_REMEMBERED_PAIRS)
def _counts(metric: Any, reply: str, references: tuple[str, ...]) -> Any:
    reply, *normal = (unicodedata.normalize("NFC", text) for text in (reply, *references))
    return metric._extract_corpus_statistics([reply], [[text] for text in normal])[0]
