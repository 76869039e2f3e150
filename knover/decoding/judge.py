"""From finished hypotheses to scored candidates."""

import dataclasses
import logging
import sys
from collections.abc import Callable, Sequence

from knover.common.steps import Steps
from knover.config.data_options import BatchOptions
from knover.config.decoding_options import DecodingOptions, RankingOptions
from knover.data.batching import batches, chunks
from knover.data.dataset import Example, dialogue_of
from knover.data.dialogue import Dialogue
from knover.data.message import Message
from knover.data.record import Record
from knover.data.tokenizers.base import Tokenizer
from knover.data.words import consensus_in_steps
from knover.decoding.hypothesis import Hypothesis
from knover.decoding.ranking import DEMOTION, UNFINISHED, Candidate, RepetitionFilter, best_first, weighted_score
from knover.decoding.reply_text import ReplyText
from knover.decoding.reranker import Reranker
from knover.decoding.tokenizing import tokenizing

logger = logging.getLogger(__name__)

_CANDIDATES_PER_STEP = 16

Found = Sequence[tuple[int | None, Hypothesis]]
"""Finished hypotheses, each with its latent value, if the model has any."""
SelfRanker = Callable[[Sequence[Record]], list[float]]
"""A generator's own scores of finished replies, such as Diamante's."""


class Judge:
    def __init__(
        self, tokenizer: Tokenizer, ranking: RankingOptions, reranker: Reranker | None, self_ranker: SelfRanker | None
    ) -> None:
        self._weights = ranking.score_weights
        self._self_ranker = self_ranker
        self._tokenizer = tokenizer
        self._ranking = ranking
        self._reranker = reranker

    def candidates_in_steps(
        self,
        example: Example,
        found: Found,
        decoding: DecodingOptions,
        text: ReplyText,
        winner_only: bool,
        step_tokens: int = sys.maxsize,
    ) -> Steps[list[Candidate]]:
        """In the order of `found`. With `winner_only`, whatever cannot change the winner is not scored."""
        weights = self._weights
        winner_only = winner_only and not logger.isEnabledFor(logging.DEBUG)
        dialogue = example.dialogue or dialogue_of(example.record, self._tokenizer)
        turns = dialogue.context if self._ranking.filter_cross_repetition else ()
        repetition = yield from tokenizing(
            sum(len(turn.content) for turn in turns),
            lambda: RepetitionFilter([self._words(turn) for turn in turns], self._ranking),
        )
        candidates = []
        for some in chunks(found, _CANDIDATES_PER_STEP):
            candidates += [self._candidate(*item, decoding, text, repetition) for item in some]
            yield len(some)
        if "consensus_score" in weights or (len(candidates) > 1 and not winner_only):
            agreement = yield from consensus_in_steps([candidate.text for candidate in candidates])
            candidates = [
                dataclasses.replace(item, consensus_score=score)
                for item, score in zip(candidates, agreement, strict=True)
            ]
        if winner_only and weights.keys() & {"nsp_score", "ranking_score"}:  # no score makes up for a demotion
            candidates = [item for item in candidates if not item.demoted] or candidates
        if self._reranker and ("nsp_score" in weights or not winner_only):
            replies = [self._whole_reply(example.record, candidate) for candidate in candidates]
            scores = yield from self._reranker.scores_in_steps(dialogue, replies, step_tokens)
            candidates = [
                dataclasses.replace(candidate, nsp_score=score)
                for candidate, score in zip(candidates, scores, strict=True)
            ]
        if self._self_ranker and "ranking_score" in weights:
            records = [self._whole_record(example.record, candidate) for candidate in candidates]
            scores = []
            for batch in batches(records, BatchOptions(in_tokens=True, batch_size=step_tokens), len):
                scores += self._self_ranker(batch)
                yield sum(map(len, batch))
            candidates = [
                dataclasses.replace(candidate, ranking_score=score)
                for candidate, score in zip(candidates, scores, strict=True)
            ]
        candidates = [self._with_final_score(candidate) for candidate in candidates]
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug(_describe(example.data_id, dialogue, candidates))
        return candidates

    def _with_final_score(self, candidate: Candidate) -> Candidate:
        score = weighted_score(candidate.to_json(), self._weights)
        if candidate.demoted:
            score -= DEMOTION
        return dataclasses.replace(candidate, score=score)

    def _candidate(
        self,
        latent_id: int | None,
        hypothesis: Hypothesis,
        decoding: DecodingOptions,
        text: ReplyText,
        repetition: RepetitionFilter,
    ) -> Candidate:
        candidate = text.candidate(hypothesis, hypothesis.score(decoding))
        demoted: str | None = UNFINISHED
        if candidate.finish_reason != "length":
            demoted = repetition.objection(candidate.text.split(), self._tokenizer.without_ending(candidate.token_ids))
        return dataclasses.replace(candidate, latent_id=latent_id, demoted=demoted)

    def _whole_reply(self, record: Record, candidate: Candidate) -> Message:
        """The candidate after any forced prefix, since the reranker has to judge the whole reply."""
        ids = [*record.reply_ids, *self._tokenizer.without_ending(candidate.token_ids)]
        return self._tokenizer.turn_of(ids, record.role_ids[-1] if record.role_ids else None)

    def _whole_record(self, prompt: Record, candidate: Candidate) -> Record:
        """The prompt and the candidate, with an end token even if the candidate is unfinished."""
        written = self._tokenizer.without_ending(candidate.token_ids)
        return prompt.with_reply([*prompt.reply_ids, *written, self._tokenizer.eos_id])

    def _words(self, turn: Message) -> list[str]:
        """A turn's words after a round trip through the tokenizer, so that they can match a candidate's."""
        return self._tokenizer.decode(self._tokenizer.ids_of_turn(turn)).split()


def _describe(data_id: int, dialogue: Dialogue, candidates: Sequence[Candidate]) -> str:
    lines = [f"Example {data_id}: {' [SEP] '.join(turn.content for turn in dialogue.context)}"]
    for candidate in best_first(candidates):
        reason = f"  ({candidate.demoted})" if candidate.demoted else ""
        lines.append(f"  {candidate.score:10.4f}  {candidate.text}{reason}")
    return "\n".join(lines)
