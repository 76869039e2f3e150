"""The one reply engine behind inference, chat and self-chat."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import NamedTuple

from knover.backends.base import Backend
from knover.common.seeds import derive_seed
from knover.config.data_options import BatchOptions
from knover.config.decoding_options import DecodingOptions, RankingOptions
from knover.data.batching import batches
from knover.data.builders.base import RecordBuilder
from knover.data.dataset import Example, dialogue_of
from knover.data.dialogue import Dialogue, Turn, chat_dialogue
from knover.data.record import Record
from knover.data.tokenizers.base import without_chinese_spaces
from knover.data.words import consensus
from knover.decoding.constraints import Constraints, barred_ids
from knover.decoding.hypothesis import Hypothesis
from knover.decoding.prompts import PromptEncoder
from knover.decoding.ranking import DEMOTION, Candidate, RepetitionFilter, best_first
from knover.decoding.reranker import Reranker
from knover.decoding.search import BeamSearch, Sampling, Strategy, search
from knover.decoding.session import Session
from knover.models.unified_transformer import UnifiedTransformer

logger = logging.getLogger(__name__)

# Bounds the cache when a batch is large, or samples and latent values multiply it.
_CELLS_AT_ONCE = BatchOptions(in_tokens=True, batch_size=12288)
_USUAL_REPLY_LENGTH = 24
_ONE_PROMPT_AT_ONCE = BatchOptions(in_tokens=False, batch_size=1)


class _Prompt(NamedTuple):
    owner: int
    record: Record
    latent_id: int
    seed: int


class ReplyEngine:
    def __init__(
        self,
        model: UnifiedTransformer,
        backend: Backend,
        builder: RecordBuilder,
        decoding: DecodingOptions,
        ranking: RankingOptions,
        reranker: Reranker | None = None,
        is_chat: bool = False,
    ) -> None:
        """`is_chat`: a context usually begins with the one before it."""
        self.builder = builder
        self._model = model
        self._backend = backend
        self._encoder = PromptEncoder(model, backend, is_chat)
        self._tokenizer = builder.tokenizer
        self._decoding = decoding
        self._ranking = ranking
        self._reranker = reranker
        self._barred = barred_ids(self._tokenizer, model.shape.vocab_size, decoding.ignore_unk)

    def reply(self, chats: Sequence[Sequence[str]], data_ids: Sequence[int]) -> list[Candidate]:
        """The best next turn for each list of turns."""
        dialogues = [chat_dialogue(turns, self.builder.options.persona) for turns in chats]
        examples = [
            Example(data_id, self.builder.build(dialogue), dialogue)
            for data_id, dialogue in zip(data_ids, dialogues, strict=True)
        ]
        for example in examples:
            self.builder.count(example.record)
        return self.winners(examples)

    def winners(self, examples: Sequence[Example]) -> list[Candidate]:
        """The best of each example's candidates. The reranker is spared those that cannot win."""
        return [best_first(found)[0] for found in self._ranked(examples, not logger.isEnabledFor(logging.DEBUG))]

    def candidates(self, examples: Sequence[Example]) -> list[list[Candidate]]:
        """For each example, in the decoder's order. A record's reply, if it has one, is continued."""
        return self._ranked(examples, only_contenders=False)

    def _ranked(self, examples: Sequence[Example], only_contenders: bool) -> list[list[Candidate]]:
        # The tokens are part of the seed so that the turns of a chat do not all reuse the same draws.
        prompts = [
            _Prompt(
                owner,
                item.record,
                latent,
                derive_seed(self._decoding.generate_seed, item.data_id, latent, item.record.token_ids),
            )
            for owner, item in enumerate(examples)
            for latent in range(self._model.num_latents)
        ]
        decoded: list[list[tuple[int, Hypothesis]]] = [[] for _ in examples]
        at_once = _ONE_PROMPT_AT_ONCE if self._decoding.mem_efficient else _CELLS_AT_ONCE
        for group in batches(prompts, at_once, self._cells_needed):
            for hypothesis in self._decode(group):
                prompt = group[hypothesis.prompt]
                decoded[prompt.owner].append((prompt.latent_id, hypothesis))
        return [self._scored(example, found, only_contenders) for example, found in zip(examples, decoded, strict=True)]

    def _cells_needed(self, prompt: _Prompt) -> int:
        options = self._decoding
        rows = options.beam_size if options.decoding_strategy == "beam_search" else options.num_samples
        return len(prompt.record) + rows * min(options.max_dec_len, _USUAL_REPLY_LENGTH)

    def _decode(self, prompts: Sequence[_Prompt]) -> list[Hypothesis]:
        options, tokenizer = self._decoding, self._tokenizer
        records = [prompt.record for prompt in prompts]
        positions = self._model.shape.max_position_embeddings
        limits = [min(options.max_dec_len, positions - record.pos_ids[-1]) for record in records]
        if options.max_total_len:
            limits = [
                min(limit, options.max_total_len - len(item)) for limit, item in zip(limits, records, strict=True)
            ]
        strategy: Strategy = (
            BeamSearch(len(prompts), options)
            if options.decoding_strategy == "beam_search"
            else Sampling([prompt.seed for prompt in prompts], options)
        )
        session = Session(self._backend, self._encoder.encode(records, [prompt.latent_id for prompt in prompts]))
        found = search(session, strategy, Constraints(records, self._barred, tokenizer, options), limits, tokenizer)
        return sorted(found, key=lambda item: (item.prompt, item.sample, -item.score(options)))

    def _scored(
        self, example: Example, found: Sequence[tuple[int, Hypothesis]], only_contenders: bool
    ) -> list[Candidate]:
        dialogue = example.dialogue or dialogue_of(example.record, self._tokenizer)
        repetition = RepetitionFilter([self._words(turn) for turn in dialogue.context], self._ranking)
        candidates = [self._candidate(latent_id, hypothesis, repetition) for latent_id, hypothesis in found]
        if self._ranking.ranking_score == "consensus_score" or (len(candidates) > 1 and not only_contenders):
            agreement = consensus([candidate.text for candidate in candidates])
            candidates = [
                dataclasses.replace(item, consensus_score=score)
                for item, score in zip(candidates, agreement, strict=True)
            ]
        if only_contenders and self._ranking.ranking_score == "nsp_score":  # no probability makes up for a demotion
            candidates = [item for item in candidates if not item.demoted] or candidates
        if self._reranker and (self._ranking.ranking_score == "nsp_score" or not only_contenders):
            replies = [self._whole_reply(example.record, candidate) for candidate in candidates]
            candidates = [
                dataclasses.replace(candidate, nsp_score=score)
                for candidate, score in zip(candidates, self._reranker.scores(dialogue, replies), strict=True)
            ]
        candidates = [
            dataclasses.replace(item, score=getattr(item, self._ranking.ranking_score) - DEMOTION * bool(item.demoted))
            for item in candidates
        ]
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug(_describe(example.data_id, dialogue, candidates))
        return candidates

    def _candidate(self, latent_id: int, hypothesis: Hypothesis, repetition: RepetitionFilter) -> Candidate:
        text_ids = self._tokenizer.without_ending(hypothesis.token_ids)
        text = self._tokenizer.decode(text_ids)
        score = hypothesis.score(self._decoding)
        return Candidate(
            without_chinese_spaces(text) if self._ranking.is_cn else text,
            hypothesis.token_ids,
            score,
            score,
            latent_id=latent_id if self._model.num_latents > 1 else None,
            demoted="unfinished" if text_ids == hypothesis.token_ids else repetition.objection(text.split(), text_ids),
        )

    def _whole_reply(self, record: Record, candidate: Candidate) -> Turn:
        """With any forced prefix, since that is what has to fit the context."""
        ids = [*record.reply_ids, *self._tokenizer.without_ending(candidate.token_ids)]
        return self._tokenizer.turn_of(ids, record.role_ids[-1] if record.role_ids else None)

    def _words(self, turn: Turn) -> list[str]:
        """As the model would write them, so that they compare with a candidate's."""
        return self._tokenizer.decode(self._tokenizer.ids_of_turn(turn)).split()


def _describe(data_id: int, dialogue: Dialogue, candidates: Sequence[Candidate]) -> str:
    lines = [f"Example {data_id}: {' [SEP] '.join(turn.text for turn in dialogue.context)}"]
    for candidate in best_first(candidates):
        reason = f"  ({candidate.demoted})" if candidate.demoted else ""
        lines.append(f"  {candidate.score:10.4f}  {candidate.text}{reason}")
    return "\n".join(lines)
