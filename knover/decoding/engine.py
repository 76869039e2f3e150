"""The one reply engine behind inference, evaluation, chat, self-chat, the server and the Python API."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from knover.backends.base import Backend
from knover.common.seeds import derive_seed
from knover.common.steps import Steps, run_to_end
from knover.config.data_options import BatchOptions
from knover.config.decoding_options import DecodingOptions, RankingOptions, why_no_such_latent
from knover.data.batching import batches
from knover.data.builders.base import RecordBuilder
from knover.data.dataset import Example
from knover.data.dialogue import Dialogue, RowError
from knover.data.live import live_example
from knover.data.record import Record
from knover.decoding.cache_budget import cache_budget, expected_cache_tokens, replies_per_prompt
from knover.decoding.decoder import Decoder
from knover.decoding.draft import Draft, Request
from knover.decoding.hypothesis import Hypothesis
from knover.decoding.judge import Judge, SelfRanker
from knover.decoding.preparation import Prepared, Preparer
from knover.decoding.prompts import Prompt, PromptEncoder
from knover.decoding.ranking import Candidate, best_first
from knover.decoding.reranker import Reranker
from knover.decoding.search import Search
from knover.models.unified_transformer import UnifiedTransformer
from knover.retrieval.retriever import Retriever


class _Prompt(NamedTuple):
    example_index: int
    record: Record
    latent_id: int
    seed: int


class ReplyEngine:
    """Decodes a batch of examples in one call, with `winners` or `candidates`.

    A live request goes step by step instead: `begin`, then `Decoder.step` until its draft is done, then `finish`.
    """

    def __init__(
        self,
        model: UnifiedTransformer,
        backend: Backend,
        builder: RecordBuilder,
        decoding: DecodingOptions,
        ranking: RankingOptions,
        reranker: Reranker | None = None,
        is_chat: bool = False,
        self_ranker: SelfRanker | None = None,
        retriever: Retriever | None = None,
    ) -> None:
        """`is_chat` means that a context usually begins with the previous one, whose cache can then be reused."""
        self.builder = builder
        self.decoding = decoding
        self.retriever = retriever
        self.cache_budget = cache_budget(decoding, backend, model.config.vocab_size)
        self._model = model
        self._encoder = PromptEncoder(model, backend, is_chat)
        self._tokenizer = builder.tokenizer
        self._preparer = Preparer(builder, model.config, ranking.is_cn)
        self._reranker = reranker
        self._judge = Judge(self._tokenizer, ranking, reranker, self_ranker)

    def winners(self, examples: Sequence[Example]) -> list[Candidate]:
        """Each example's best candidate."""
        return [best_first(found)[0] for found in self._ranked(examples, winner_only=True)]

    def candidates(self, examples: Sequence[Example]) -> list[list[Candidate]]:
        """Each example's candidates, by latent value and sample. A record's reply, if it has one, is continued."""
        return self._ranked(examples, winner_only=False)

    def example(self, dialogue: Dialogue, data_id: int = 0) -> tuple[Example, list[str]]:
        """The example for a live dialogue, and what was cut to fit the length limits. Raises RowError."""
        if self.retriever:
            dialogue = self.retriever.ground(dialogue, self.builder)
        return live_example(self.builder, self._model.config, dialogue, data_id)

    def ground(self, request: Request) -> Steps[Request]:
        """The request with the passages that fit it, if the job has documents. A second call changes nothing."""
        if not self.retriever or request.raw_prompt is not None:
            return request
        dialogue = yield from self.retriever.ground_in_steps(request.dialogue, self.builder)
        return dataclasses.replace(request, dialogue=dialogue)

    def decoder(self) -> Decoder:
        return Decoder(self._encoder)

    def begin(self, request: Request, decoder: Decoder) -> Draft:
        """Encode the context, and add its search to the decoder. Raises RowError."""
        request = run_to_end(self.ground(request))
        prepared, options = self._preparer.live(request), request.decoding
        example, cuts, text, _, notes = prepared
        prompts = self._prompts([example], options)
        search = self._start(prompts, [prepared], options, decoder)
        cache_tokens = len(prompts) * self._cache_tokens(example.record, options)
        has_one_candidate = len(prompts) * replies_per_prompt(options) == 1
        return Draft(request, example, cuts, search, text, cache_tokens, has_one_candidate, notes)

    def finish(self, draft: Draft, winner_only: bool = False) -> list[Candidate]:
        """The candidates of a draft that is done, best first."""
        options = draft.request.decoding
        latent_ids = self._latent_ids(options)
        found = [(self._latent(latent_ids[item.prompt]), item) for item in _in_order(draft.search, options)]
        try:
            return best_first(self._judge.candidates(draft.example, found, options, draft.text, winner_only))
        finally:
            if self._reranker:
                self._reranker.builder.forget()

    def _ranked(self, examples: Sequence[Example], winner_only: bool) -> list[list[Candidate]]:
        options = self.decoding
        prepared = [self._preparer.row(example, options) for example in examples]
        decoded: list[list[tuple[int | None, Hypothesis]]] = [[] for _ in examples]
        batching = BatchOptions(in_tokens=True, batch_size=self.cache_budget)
        prompts = self._prompts([item.example for item in prepared], options)
        for group in batches(prompts, batching, lambda prompt: self._cache_tokens(prompt.record, options)):
            decoder = self.decoder()
            search = self._start(group, prepared, options, decoder)
            decoder.run_to_the_end()
            for hypothesis in _in_order(search, options):
                prompt = group[hypothesis.prompt]
                decoded[prompt.example_index].append((self._latent(prompt.latent_id), hypothesis))
        return [
            self._judge.candidates(item.example, found, options, item.text, winner_only)
            for item, found in zip(prepared, decoded, strict=True)
        ]

    def _prompts(self, examples: Sequence[Example], options: DecodingOptions) -> list[_Prompt]:
        """One for each example and latent value."""
        prompts = []
        for index, example in enumerate(examples):
            for latent_id in self._latent_ids(options):
                # The tokens are part of the seed so that the turns of a chat do not all reuse the same draws.
                seed = derive_seed(options.generate_seed, example.data_id, latent_id, example.record.token_ids)
                prompts.append(_Prompt(index, example.record, latent_id, seed))
        return prompts

    def _start(
        self, prompts: Sequence[_Prompt], prepared: Sequence[Prepared], options: DecodingOptions, decoder: Decoder
    ) -> Search:
        """`prepared` has an item for each example."""
        inputs = [prepared[prompt.example_index] for prompt in prompts]
        search = self._preparer.search(inputs, [prompt.seed for prompt in prompts], options)
        decoder.add(search, self._encoder.encode([Prompt(prompt.record, prompt.latent_id) for prompt in prompts]))
        return search

    def _latent_ids(self, options: DecodingOptions) -> Sequence[int]:
        """The latent values to answer with. Raises RowError."""
        if options.latent_id is None:
            return range(self._model.num_latents)
        if problem := why_no_such_latent(options.latent_id, self._model.num_latents if self._model.has_latent else 0):
            raise RowError(problem)
        return [options.latent_id]

    def _cache_tokens(self, record: Record, options: DecodingOptions) -> int:
        """For one latent value."""
        sharers = len(self._latent_ids(options)) if self._encoder.shares_context(record) else 1
        return expected_cache_tokens(math.ceil(len(record) / sharers), options)

    def _latent(self, latent_id: int) -> int | None:
        return latent_id if self._model.num_latents > 1 else None


def _in_order(search: Search, options: DecodingOptions) -> list[Hypothesis]:
    return sorted(search.done, key=lambda item: (item.prompt, item.sample, -item.score(options)))
