"""Ranking the passages for a conversation.

A passage's score is the sum of what the last question, the earlier questions and the conversation's subject say for
it. The unit is that of `DenseIndex.similarities`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from knover.common.steps import Steps
from knover.data.batching import chunks
from knover.data.dialogue import Dialogue
from knover.data.message import ASSISTANT, USER, Message
from knover.retrieval.index import Index
from knover.retrieval.lexical import Scores, best_first
from knover.retrieval.passages import count_words
from knover.retrieval.subjects import Subject
from knover.retrieval.terms import terms_of

NATS_PER_SCORE = 20.0
"""Sentence encoders are trained so that this many times the cosine is a logit."""
DEPTH = 100
"""How many passages a search ranks."""

_MOST_TURNS = 24
_MOST_CHARACTERS = 800
# A weight that ends in ALONE holds where there is no encoder.
_BM25_WEIGHT, _BM25_WEIGHT_ALONE = 0.02, 0.08
_EARLIER_QUESTIONS = 2
_EARLIER_WEIGHT = 0.3
# What the question's words and the conversation's subject count for in a passage's relevance.
_COVERAGE_WEIGHT, _COVERAGE_WEIGHT_ALONE = 0.1, 0.6
_SUBJECT_WEIGHT, _SUBJECT_WEIGHT_ALONE = 0.1, 0.25
_PAIRS_PER_STEP = 2


class Hit(NamedTuple):
    passage: int
    score: float
    relevance: float
    """How well it fits the question at all, from about 0 to 1. The score only compares passages with each other."""


class PassageReranker(NamedTuple):
    probabilities: Callable[[Dialogue, Sequence[Message]], Sequence[float]]
    """That each passage, taken as a reply, fits the dialogue."""
    reads_conversations: bool
    """Otherwise it is a cross-encoder that knows single questions."""
    depth: int


class Ranking(NamedTuple):
    scores: Scores
    fit: Scores
    """How well each passage fits the last question alone."""
    in_subject: Scores
    """What being about the conversation's subject adds to that."""
    subjects: list[Subject]


def recent_turns(context: Sequence[Message]) -> tuple[Message, ...]:
    """What a search reads: up to the user's last turn, without system text and tools, and of a bounded length."""
    turns: list[Message] = []
    for message in reversed(context):
        if message.content and (message.role == USER or (turns and message.role == ASSISTANT)):
            turns.append(Message(message.role, _shortened(message)))
            if len(turns) == _MOST_TURNS:
                break
    return tuple(reversed(turns))


def _shortened(message: Message) -> str:
    """A long message has its question at the start or at the end, around whatever was pasted."""
    text, half = message.content, _MOST_CHARACTERS // 2
    if len(text) > _MOST_CHARACTERS:
        text = f"{text[:half]} {text[-half:]}"
    if message.is_tokenized:  # SentencePiece's pieces
        text = text.replace(" ", "").replace("\u2581", " ")
    return text.encode(errors="replace").decode()


def search(index: Index, turns: Sequence[Message], reranker: PassageReranker | None = None) -> Steps[list[Hit]]:
    """The best passages, best first. `turns` are from `recent_turns`."""
    if not turns:
        return []
    scores, fit, in_subject, subjects = yield from rank(index, turns)
    relevance = fit + in_subject
    hits = [Hit(int(best), float(scores[best]), float(relevance[best])) for best in best_first(scores, DEPTH)]
    if reranker:
        hits[: reranker.depth] = yield from _reranked(index, hits[: reranker.depth], turns, subjects, reranker)
    return hits


def rank_by_words(index: Index, turns: Sequence[Message], beside_vectors: bool) -> Ranking:
    """The part of every passage's score and relevance that needs no encoder."""
    subjects = index.subjects.of([turn.content for turn in turns])
    lift = index.subjects.lift(subjects)
    terms = set(terms_of(turns[-1].content))
    earlier, earlier_weight = _earlier_questions(turns, subjects)
    bm25 = index.lexical.scores(terms) + earlier_weight * index.lexical.scores(set(terms_of(earlier)) - terms)
    scores = lift / np.float32(NATS_PER_SCORE) + (_BM25_WEIGHT if beside_vectors else _BM25_WEIGHT_ALONE) * bm25
    coverage = index.lexical.coverage(terms)
    in_subject = (lift / max(lift.max(), 1)).astype(np.float32)
    if beside_vectors:
        return Ranking(scores, _COVERAGE_WEIGHT * coverage, _SUBJECT_WEIGHT * in_subject, subjects)
    # Most words of a spoken question are in no passage, so below the named subject one word in common is enough.
    return Ranking(
        scores, _COVERAGE_WEIGHT_ALONE * coverage, _SUBJECT_WEIGHT_ALONE * in_subject * (coverage > 0), subjects
    )


def rank(index: Index, turns: Sequence[Message]) -> Steps[Ranking]:
    dense = index.dense
    ranking = rank_by_words(index, turns, beside_vectors=dense is not None)
    yield 1
    if not dense:
        return ranking
    question = turns[-1].content
    earlier, earlier_weight = _earlier_questions(turns, ranking.subjects)
    if dense.encoder.reads_conversations:
        query, earlier = dense.encoder.embed_conversations([[turn.content for turn in turns]])[0], ""
    else:
        query = dense.encoder.embed([question], "query")[0]
    similarities = dense.similarities(query)
    scores = ranking.scores + similarities
    # A dot product does not say whether anything fits at all.
    fit = ranking.fit + (similarities if dense.encoder.uses_cosine else 1)
    yield count_words(question)
    if earlier:
        scores += earlier_weight * dense.similarities(dense.encoder.embed([earlier], "query")[0])
        yield count_words(earlier)
    return ranking._replace(scores=scores, fit=fit)


def _earlier_questions(turns: Sequence[Message], subjects: Sequence[Subject]) -> tuple[str, float]:
    """Their text and their weight. They stand in for a subject that no title names, and distract beside one."""
    questions = [turn.content for turn in turns[:-1] if turn.role == USER]
    named_now = " ".join(subject.title for subject in subjects if not subject.age and subject.probability > 0.5)
    if questions and named_now and set(terms_of(turns[-1].content)) <= set(terms_of(named_now)):
        return questions[-1], 1.0  # "And the other one?" asks the same question again
    named = max((subject.probability for subject in subjects if subject.age), default=0.0)
    return " ".join(questions[-_EARLIER_QUESTIONS:]), _EARLIER_WEIGHT * (1 - named)


def _reranked(
    index: Index, hits: Sequence[Hit], turns: Sequence[Message], subjects: Sequence[Subject], reranker: PassageReranker
) -> Steps[list[Hit]]:
    """The reranker's log-odds are added to the scores, so what the search knows of the subject is not lost."""
    if not reranker.reads_conversations:
        question = turns[-1].content
        subject = max(subjects, key=lambda item: item.probability, default=None)
        if subject and subject.age and subject.probability > 0.25:
            question = f"{subject.title}: {question}"
        turns = [Message(USER, question)]
    probabilities: list[float] = []
    for some in chunks(hits, _PAIRS_PER_STEP):
        texts = [index.passages[hit.passage].titled_text for hit in some]
        probabilities += reranker.probabilities(Dialogue(turns), [Message(ASSISTANT, text) for text in texts])
        yield sum(map(count_words, texts))
    fits = np.clip(np.nan_to_num(probabilities), 1e-7, 1 - 1e-7)
    log_odds = np.log(fits / (1 - fits))
    rescored = [
        Hit(hit.passage, hit.score + float(change) / NATS_PER_SCORE, max(hit.relevance, float(fit)))
        for hit, change, fit in zip(hits, log_odds, fits, strict=True)
    ]
    return sorted(rescored, key=lambda hit: -hit.score)
