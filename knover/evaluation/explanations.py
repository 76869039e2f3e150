"""Metrics and comparisons in plain words, for a reader of the report who has not read the manual."""

from collections.abc import Iterable, Sequence

from knover.evaluation.tables import Table

MEANINGS = {
    "bits_per_byte": "How surprised the model is by the replies that people wrote. Lower is better.",
    "marginal_bits_per_byte": "The same for Plato, over all its latent values. Lower is better.",
    "ppl": "Perplexity: that surprise for each token. Lower is better, but it compares only under one tokenizer.",
    "bleu": "How many runs of words the replies share with people's, from 0 to 100. Good replies may share none.",
    "chrf": "Like bleu, but by runs of characters.",
    "f1": "The share of words that a reply has in common with the person's.",
    "rouge_l": "Like f1, but the words must come in the same order.",
    "similarity": "How near a reply's meaning is to that of a person's reply, up to 1, by a sentence encoder.",
    "different_replies": "How many different replies Plato's latent values give to one context.",
    "knowledge_f1": "The share of words that a reply has in common with the knowledge that it was given.",
    "distinct_1": "The share of different words among all the replies' words. Higher is more varied.",
    "distinct_2": "The same for pairs of words.",
    "length": "The mean number of words in a reply.",
    "repetition_rate": "The share of replies that repeat three words in a row. Lower is better.",
    "unfinished_rate": "The share of replies that were cut off at the length limit. Lower is better.",
    "copied_rate": "The share of replies that are copies of a turn in the training data.",
    "accuracy": "The share of answers that are right.",
    "macro_f1": "The mean of each label's F1, so that a rare label counts as much as a common one.",
    "auc": "How often a right reply scores above a wrong one. Chance is 0.5.",
    "r10_at_1": "How often the right reply comes first among ten. Chance is 0.1.",
    "mrr": "The mean of one over the right reply's rank among ten.",
    "recall_at_1": "How often the search puts the right document first.",
    "recall_at_5": "How often the right document is among the first five.",
    "retrieval_mrr": "The mean of one over the right document's rank.",
    "source_recall": "How often the right document was among those that the model was given.",
    "pair_accuracy": "How often the model favours the reply that was rated better.",
    "reward_accuracy": "How often preference training moved the model the way that a rating asks.",
    "win_rate": "How often the judge prefers the second run's reply, with a tie as half. Even is 0.5.",
}


def meanings_of(tables: Iterable[Table]) -> dict[str, str]:
    """Of the metrics that these tables show."""
    shown = {line[0] for table in tables for line in table.lines}
    return {metric: meaning for metric, meaning in MEANINGS.items() if metric in shown}


def conclusion(comparison: Table) -> str:
    """A comparison, whose lines each start with a metric and end with a verdict, as its question and an answer."""
    findings = []
    for verdict in ("better", "worse"):
        metrics = [line[0] for line in comparison.lines if line[-1] == verdict]
        if metrics:
            findings.append(f"{verdict} in {_listed(metrics)}")
    if not findings:
        return f"{comparison.title} No metric shows a clear difference."
    return f"{comparison.title} It is clearly {', and clearly '.join(findings)}."


def _listed(names: Sequence[str]) -> str:
    if len(names) == 1:
        return names[0]
    return f"{', '.join(names[:-1])} and {names[-1]}"
