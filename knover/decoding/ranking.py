"""Which candidate wins, and why some are demoted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from knover.config.decoding_options import RankingOptions
from knover.data.dialogue import Source
from knover.data.message import ToolCall
from knover.data.words import ngrams
from knover.decoding.token_logprobs import TokenLogprob

DEMOTION = 1000.0
UNFINISHED = "unfinished"


@dataclass(frozen=True)
class Candidate:
    """One possible reply. A score that was not computed is None."""

    text: str
    token_ids: tuple[int, ...]
    """As generated, with EOS if it ended."""
    score: float
    """The ranking score, less 1000 if the candidate is demoted."""
    decode_score: float
    nsp_score: float | None = None
    consensus_score: float | None = None
    latent_id: int | None = None
    demoted: str | None = None
    """The reason, if it is demoted."""
    ranking_score: float | None = None
    """Diamante's own score of the reply."""
    reasoning: str = ""
    """The model's thought, where parse_reply has taken it out of the text."""
    tool_calls: tuple[ToolCall, ...] = ()
    """Likewise its calls, each with a `name`, and `arguments` as JSON text."""
    logprobs: tuple[TokenLogprob, ...] = ()
    """With the option logprobs: the tokens of the text."""
    finish_reason: str = "stop"
    """stop, tool_calls, or length if a length limit cut it short."""
    sources: list[Source] = field(default_factory=list, hash=False)
    """With documents: the passages that the model was given, best first."""

    def to_json(self) -> dict[str, Any]:
        fields = {
            "response": self.text,
            "score": self.score,
            "decode_score": self.decode_score,
            "nsp_score": self.nsp_score,
            "consensus_score": self.consensus_score,
            "ranking_score": self.ranking_score,
            "latent_id": self.latent_id,
            "demoted": self.demoted,
            "response_token_ids": self.token_ids,
            "reasoning": self.reasoning or None,
            "tool_calls": [{"name": call.name, "arguments": call.arguments} for call in self.tool_calls] or None,
            "logprobs": [token.to_json() for token in self.logprobs] or None,
        }
        return {name: value for name, value in fields.items() if value is not None}

    def to_message(self) -> dict[str, Any]:
        """The reply as one of OpenAI's messages, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


def weighted_score(candidate: Mapping[str, Any], weights: Mapping[str, float]) -> float:
    """The weighted sum of the scores of a candidate, which is given in the form of `Candidate.to_json`."""
    total = 0.0
    for name, weight in weights.items():
        total += weight * (len(candidate["response_token_ids"]) if name == "length" else candidate[name])
    return total


def best_first(candidates: Sequence[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: -candidate.score)


class RepetitionFilter:
    """Finds replies that repeat themselves or their context, which is given as the words of each turn."""

    def __init__(self, context: Sequence[Sequence[str]], options: RankingOptions) -> None:
        self._options = options
        self._context_ngrams = {
            ngram for turn in context if options.filter_cross_repetition for ngram in self._word_ngrams(turn)
        }

    def objection(self, words: Sequence[str], token_ids: Sequence[int]) -> str | None:
        """The reason to demote a reply, if there is one."""
        word_ngrams = self._word_ngrams(words)
        if self._context_ngrams.intersection(word_ngrams):
            return "echoes the context"
        token_ngrams = ngrams(token_ids, self._options.repetition_ngram)
        if len(set(word_ngrams)) < len(word_ngrams) or len(set(token_ngrams)) < len(token_ngrams):
            return "repeats itself"
        return None

    def _word_ngrams(self, words: Sequence[str]) -> list[tuple[str, ...]]:
        units = [word.lower() for word in words]
        return ngrams(list("".join(units)) if self._options.is_cn else units, self._options.repetition_ngram)
