"""The one reply engine behind inference, evaluation, chat, self-chat, the server and the Python API."""

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

from knover.backends.base import Backend
from knover.common.seeds import derive_seed
from knover.config.data_options import BatchOptions
from knover.config.decoding_options import DecodingOptions, RankingOptions
from knover.data.batching import batches
from knover.data.builders.base import RecordBuilder
from knover.data.dataset import Example
from knover.data.dialogue import Dialogue, RowError
from knover.data.live import live_example
from knover.data.record import Record
from knover.decoding.constraints import Constraints, barred_ids
from knover.decoding.decoder import Decoder
from knover.decoding.draft import Draft, Request
from knover.decoding.hypothesis import Hypothesis
from knover.decoding.judge import Judge
from knover.decoding.prompts import Prompt, PromptEncoder
from knover.decoding.ranking import Candidate, best_first
from knover.decoding.reply_text import ReplyText
from knover.decoding.reranker import Reranker
from knover.decoding.search import BeamSearch, Sampling, Search, Strategy
from knover.models.unified_transformer import UnifiedTransformer

CELLS_AT_ONCE = 12288
"""Bounds the cache when a batch is large, or samples and latent values multiply it."""
_USUAL_REPLY_LENGTH = 24


class _Prompt(NamedTuple):
    owner: int
    record: Record
    latent_id: int
    seed: int


class ReplyEngine:
    """It decodes a batch of examples in one call, or live requests step by step: begin, Decoder.step, finish."""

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
        self.decoding = decoding
        self._model = model
        self._encoder = PromptEncoder(model, backend, is_chat)
        self._tokenizer = builder.tokenizer
        self._is_cn = ranking.is_cn
        self._reranker = reranker
        self._judge = Judge(self._tokenizer, ranking, reranker)
        self._barred = cache(partial(barred_ids, self._tokenizer, model.config.vocab_size))

    def winners(self, examples: Sequence[Example]) -> list[Candidate]:
        return [best_first(found)[0] for found in self._ranked(examples, only_contenders=True)]

    def candidates(self, examples: Sequence[Example]) -> list[list[Candidate]]:
        """For each example, in the decoder's order. A record's reply, if it has one, is continued."""
        return self._ranked(examples, only_contenders=False)

    def example(self, dialogue: Dialogue, data_id: int = 0) -> tuple[Example, list[str]]:
        """Of a live dialogue; also what it lost to the budgets. Raises RowError."""
        return live_example(self.builder, self._model.config, dialogue, data_id)

    def decoder(self) -> Decoder:
        return Decoder(self._encoder)

    def begin(self, request: Request, decoder: Decoder) -> Draft:
        """Encodes the context. Raises RowError."""
        example, cuts = self.example(request.dialogue, request.data_id)
        options, text = request.decoding, ReplyText(self._tokenizer, self._is_cn, request.stop)
        if 0 < options.max_total_len <= len(example.record):
            raise RowError(
                f"the input takes {len(example.record)} tokens, and max_total_len={options.max_total_len} leaves none "
                "for a reply. Raise max_total_len, or lower max_src_len."
            )
        prompts = self._prompts([example], options)
        search = self._start(prompts, options, text, decoder)
        cells = sum(_cells_needed(options, prompt) for prompt in prompts)
        return Draft(request, example, cuts, search, text, cells, len(prompts) * _rows_of_a_prompt(options) == 1)

    def finish(self, draft: Draft, only_contenders: bool = False) -> list[Candidate]:
        """Of a draft that is done, best first."""
        options = draft.request.decoding
        found = [(self._latent(item.prompt), item) for item in _in_order(draft.search, options)]
        try:
            return best_first(self._judge.candidates(draft.example, found, options, draft.text, only_contenders))
        finally:
            if self._reranker:
                self._reranker.builder.forget()

    def _ranked(self, examples: Sequence[Example], only_contenders: bool) -> list[list[Candidate]]:
        options, text = self.decoding, ReplyText(self._tokenizer, self._is_cn)
        decoded: list[list[tuple[int | None, Hypothesis]]] = [[] for _ in examples]
        at_once = BatchOptions(in_tokens=True, batch_size=1 if options.mem_efficient else CELLS_AT_ONCE)
        for group in batches(self._prompts(examples, options), at_once, partial(_cells_needed, options)):
            decoder = self.decoder()
            search = self._start(group, options, text, decoder)
            decoder.run_to_the_end()
            for hypothesis in _in_order(search, options):
                prompt = group[hypothesis.prompt]
                decoded[prompt.owner].append((self._latent(prompt.latent_id), hypothesis))
        return [
            self._judge.candidates(example, found, options, text, only_contenders)
            for example, found in zip(examples, decoded, strict=True)
        ]

    def _prompts(self, examples: Sequence[Example], options: DecodingOptions) -> list[_Prompt]:
        # The tokens are part of the seed so that the turns of a chat do not all reuse the same draws.
        return [
            _Prompt(
                owner,
                item.record,
                latent,
                derive_seed(options.generate_seed, item.data_id, latent, item.record.token_ids),
            )
            for owner, item in enumerate(examples)
            for latent in range(self._model.num_latents)
        ]

    def _start(self, prompts: Sequence[_Prompt], options: DecodingOptions, text: ReplyText, decoder: Decoder) -> Search:
        records = [prompt.record for prompt in prompts]
        positions = self._model.config.max_position_embeddings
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
        constraints = Constraints(records, self._barred(options.ignore_unk), self._tokenizer, options)
        search = Search(strategy, constraints, limits, text.has_ended)
        decoder.add(search, self._encoder.encode([Prompt(prompt.record, prompt.latent_id) for prompt in prompts]))
        return search

    def _latent(self, latent_id: int) -> int | None:
        return latent_id if self._model.num_latents > 1 else None


def _rows_of_a_prompt(options: DecodingOptions) -> int:
    return options.beam_size if options.decoding_strategy == "beam_search" else options.num_samples


def _cells_needed(options: DecodingOptions, prompt: _Prompt) -> int:
    return len(prompt.record) + _rows_of_a_prompt(options) * min(options.max_dec_len, _USUAL_REPLY_LENGTH)


def _in_order(search: Search, options: DecodingOptions) -> list[Hypothesis]:
    return sorted(search.done, key=lambda item: (item.prompt, item.sample, -item.score(options)))
