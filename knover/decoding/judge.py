"""From finished hypotheses to scored candidates."""

import dataclasses
import logging
from collections.abc import Sequence

from knover.config.decoding_options import DecodingOptions, RankingOptions
from knover.data.dataset import Example, dialogue_of
from knover.data.dialogue import Dialogue
from knover.data.message import Message
from knover.data.record import Record
from knover.data.tokenizers.base import Tokenizer
from knover.data.words import consensus
from knover.decoding.hypothesis import Hypothesis
from knover.decoding.ranking import DEMOTION, UNFINISHED, Candidate, RepetitionFilter, best_first
from knover.decoding.reply_text import ReplyText
from knover.decoding.reranker import Reranker

logger = logging.getLogger(__name__)

Found = Sequence[tuple[int | None, Hypothesis]]
"""Finished hypotheses, each with its latent value, if the model has any."""


class Judge:
    def __init__(self, tokenizer: Tokenizer, ranking: RankingOptions, reranker: Reranker | None) -> None:
        self._tokenizer = tokenizer
        self._ranking = ranking
        self._reranker = reranker

    def candidates(
        self, example: Example, found: Found, decoding: DecodingOptions, text: ReplyText, winner_only: bool
    ) -> list[Candidate]:
        """In the order of `found`. With `winner_only`, whatever cannot change the winner is not scored."""
        by = self._ranking.ranking_score
        winner_only = winner_only and not logger.isEnabledFor(logging.DEBUG)
        dialogue = example.dialogue or dialogue_of(example.record, self._tokenizer)
        repetition = RepetitionFilter([self._words(turn) for turn in dialogue.context], self._ranking)
        candidates = [self._candidate(*item, decoding, text, repetition) for item in found]
        if by == "consensus_score" or (len(candidates) > 1 and not winner_only):
            agreement = consensus([candidate.text for candidate in candidates])
            candidates = [
                dataclasses.replace(item, consensus_score=score)
                for item, score in zip(candidates, agreement, strict=True)
            ]
        if winner_only and by == "nsp_score":  # no probability makes up for a demotion
            candidates = [item for item in candidates if not item.demoted] or candidates
        if self._reranker and (by == "nsp_score" or not winner_only):
            replies = [self._whole_reply(example.record, candidate) for candidate in candidates]
            candidates = [
                dataclasses.replace(candidate, nsp_score=score)
                for candidate, score in zip(candidates, self._reranker.scores(dialogue, replies), strict=True)
            ]
        candidates = [
            dataclasses.replace(item, score=getattr(item, by) - DEMOTION * bool(item.demoted)) for item in candidates
        ]
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug(_describe(example.data_id, dialogue, candidates))
        return candidates

    def _candidate(
        self,
        latent_id: int | None,
        hypothesis: Hypothesis,
        decoding: DecodingOptions,
        text: ReplyText,
        repetition: RepetitionFilter,
    ) -> Candidate:
        ids, score = hypothesis.token_ids, hypothesis.score(decoding)
        decoded = text.whole(ids)
        objection = repetition.objection(decoded.split(), self._tokenizer.without_ending(ids))
        return Candidate(
            decoded, ids, score, score, latent_id=latent_id, demoted=objection if text.has_ended(ids) else UNFINISHED
        )

    def _whole_reply(self, record: Record, candidate: Candidate) -> Message:
        """The candidate after any forced prefix, since the reranker has to judge the whole reply."""
        ids = [*record.reply_ids, *self._tokenizer.without_ending(candidate.token_ids)]
        return self._tokenizer.turn_of(ids, record.role_ids[-1] if record.role_ids else None)

    def _words(self, turn: Message) -> list[str]:
        """A turn's words after a round trip through the tokenizer, so that they can match a candidate's."""
        return self._tokenizer.decode(self._tokenizer.ids_of_turn(turn)).split()


def _describe(data_id: int, dialogue: Dialogue, candidates: Sequence[Candidate]) -> str:
    lines = [f"Example {data_id}: {' [SEP] '.join(turn.content for turn in dialogue.context)}"]
    for candidate in best_first(candidates):
        reason = f"  ({candidate.demoted})" if candidate.demoted else ""
        lines.append(f"  {candidate.score:10.4f}  {candidate.text}{reason}")
    return "\n".join(lines)
