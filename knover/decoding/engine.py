"""The one reply engine behind inference, evaluation, chat, self-chat, the server and the Python API."""

import dataclasses
import math
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from knover.backends.base import Backend
from knover.common.seeds import derive_seed
from knover.common.steps import Steps, in_background, run_to_end
from knover.config.data_options import BatchOptions
from knover.config.decoding_options import DecodingOptions, RankingOptions, why_no_such_latent
from knover.data.batching import batches
from knover.data.builders.base import RecordBuilder
from knover.data.dataset import Example
from knover.data.dialogue import Dialogue, RowError
from knover.data.live import live_example
from knover.data.record import Record
from knover.data.tokenizers.base import LONG_TEXT
from knover.decoding.cache_budget import cache_budget, expected_cache_tokens, replies_per_prompt
from knover.decoding.decoder import Decoder
from knover.decoding.draft import Draft, Request
from knover.decoding.hypothesis import Hypothesis
from knover.decoding.judge import Judge, SelfRanker
from knover.decoding.prefix_cache import PrefixCache
from knover.decoding.preparation import Prepared, Preparer
from knover.decoding.prompts import Prompt, PromptEncoder
from knover.decoding.ranking import Candidate, best_first
from knover.decoding.reranker import Reranker
from knover.decoding.search import Search
from knover.decoding.tokenizing import characters_in, tokenizing
from knover.models.outlines import GeneratorOutline
from knover.retrieval.retriever import Retriever

_SEQUENCES_PER_TOKEN_OF_WORK = 16
"""For setting up a search, which gives each sequence a random stream."""


class _Prompt(NamedTuple):
    example_index: int
    record: Record
    latent_id: int
    seed: int


class ReplyEngine:
    """Decodes a batch of examples in one call, with `winners` or `candidates`.

    A live request goes step by step instead: `begin`, then `Decoder.step` until its draft is done, then `finish`.
    The server divides those further: `prepare_in_steps`, an encoder and decoders of its own, and `finish_in_steps`.
    """

    def __init__(
        self,
        model: GeneratorOutline,
        backend: Backend,
        new_builder: Callable[[], RecordBuilder],
        decoding: DecodingOptions,
        ranking: RankingOptions,
        reranker: Reranker | None = None,
        is_chat: bool = False,
        self_ranker: SelfRanker | None = None,
        retriever: Retriever | None = None,
    ) -> None:
        """`is_chat` means that a context usually begins with the previous one, whose cache can then be reused."""
        self.builder = builder = new_builder()
        self._new_builder = new_builder
        self.decoding = decoding
        self.retriever = retriever
        self.cache_budget = cache_budget(decoding, backend, model.config.vocab_size)
        self._model = model
        self._backend = backend
        self._is_cn = ranking.is_cn
        # One conversation, to the token.
        self._encoder = self.new_encoder(block_size=1, num_blocks=builder.options.total_budget if is_chat else 0)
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

    def new_encoder(self, block_size: int, num_blocks: int, step_tokens: int = sys.maxsize) -> PromptEncoder:
        """With a prefix cache of its own, unless `num_blocks` is 0."""
        prefix_cache = PrefixCache(self._backend, block_size, num_blocks) if num_blocks else None
        return PromptEncoder(self._model, self._backend, prefix_cache, step_tokens)

    def decoder(self) -> Decoder:
        return Decoder(self._encoder)

    def begin(self, request: Request, decoder: Decoder) -> Draft:
        """Encode the context, and add its search to the decoder. Raises RowError."""
        (draft,) = run_to_end(self.prepare_in_steps([request]))
        decoder.add(draft.search, self._encoder.encode(self.prompts_of(draft)))
        return draft

    def finish(self, draft: Draft, winner_only: bool = False) -> list[Candidate]:
        """The candidates of a draft that is done, best first."""
        return run_to_end(self.finish_in_steps(draft, winner_only))

    def prepare_in_steps(self, requests: Sequence[Request]) -> Steps[list[Draft]]:
        """Search the documents and tokenize, once for neighbours that differ only in data_id. Raises RowError."""
        drafts = []
        for common, group in groupby(requests, lambda request: dataclasses.replace(request, data_id=0)):
            grounded = yield from self._grounded(common)
            prepared = yield from self._prepared(grounded)
            for request in group:
                drafts.append(self._draft(dataclasses.replace(grounded, data_id=request.data_id), prepared))
                yield len(drafts[-1].search.live) / _SEQUENCES_PER_TOKEN_OF_WORK
        return drafts

    def prompts_of(self, draft: Draft) -> list[Prompt]:
        return [Prompt(draft.example.record, latent_id) for latent_id in self._latent_ids(draft.request.decoding)]

    def finish_in_steps(
        self, draft: Draft, winner_only: bool, step_tokens: int = sys.maxsize
    ) -> Steps[list[Candidate]]:
        options = draft.request.decoding
        latent_ids = self._latent_ids(options)
        found = [(self._latent(latent_ids[item.prompt]), item) for item in _in_order(draft.search, options)]
        try:
            steps = self._judge.candidates_in_steps(draft.example, found, options, draft.text, winner_only, step_tokens)
            return best_first((yield from steps))
        finally:
            if self._reranker:
                self._reranker.builder.forget()

    def _grounded(self, request: Request) -> Steps[Request]:
        """The request with the passages that fit it, if the job has documents."""
        if not self.retriever or request.raw_prompt is not None:
            return request
        dialogue = yield from self.retriever.ground_in_steps(request.dialogue, self.builder)
        return dataclasses.replace(request, dialogue=dialogue)

    def _prepared(self, request: Request) -> Steps[Prepared]:
        """A long text is tokenized in the background, and so is a request that may need a grammar compiled."""
        options = request.decoding
        characters = characters_in(request.dialogue) + len(request.raw_prompt or "")
        needs_grammar = options.response_format != "text" or options.tools or request.dialogue.tools
        if characters < LONG_TEXT and not needs_grammar and not request.template_variables:
            return (yield from tokenizing(characters, lambda: self._preparer.live(request)))
        preparer = self._background_preparer
        prepared = yield from in_background(lambda: preparer.live(request))
        self.builder.count(prepared.example.record)
        self.builder.tally.update(prepared.cuts)
        return prepared

    @cached_property
    def _background_preparer(self) -> Preparer:
        return Preparer(self._new_builder(), self._model.config, self._is_cn)

    def _draft(self, request: Request, prepared: Prepared) -> Draft:
        options, example = request.decoding, dataclasses.replace(prepared.example, data_id=request.data_id)
        prompts = self._prompts([example], options)
        search = self._search(prompts, [prepared._replace(example=example)], options)
        cache_tokens = len(prompts) * self._cache_tokens(example.record, options)
        is_single = len(prompts) * replies_per_prompt(options) == 1
        return Draft(request, example, prepared.cuts, search, prepared.text, cache_tokens, is_single, prepared.notes)

    def _ranked(self, examples: Sequence[Example], winner_only: bool) -> list[list[Candidate]]:
        options = self.decoding
        prepared = [self._preparer.row(example, options) for example in examples]
        decoded: list[list[tuple[int | None, Hypothesis]]] = [[] for _ in examples]
        batching = BatchOptions(in_tokens=True, batch_size=self.cache_budget)
        prompts = self._prompts([item.example for item in prepared], options)
        for group in batches(prompts, batching, lambda prompt: self._cache_tokens(prompt.record, options)):
            decoder = self.decoder()
            search = self._search(group, prepared, options)
            decoder.add(search, self._encoder.encode([Prompt(prompt.record, prompt.latent_id) for prompt in group]))
            decoder.run_to_the_end()
            for hypothesis in _in_order(search, options):
                prompt = group[hypothesis.prompt]
                decoded[prompt.example_index].append((self._latent(prompt.latent_id), hypothesis))
        return [
            run_to_end(self._judge.candidates_in_steps(item.example, found, options, item.text, winner_only))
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

    def _search(self, prompts: Sequence[_Prompt], prepared: Sequence[Prepared], options: DecodingOptions) -> Search:
        """`prepared` has an item for each example."""
        inputs = [prepared[prompt.example_index] for prompt in prompts]
        return self._preparer.search(inputs, [prompt.seed for prompt in prompts], options)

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
