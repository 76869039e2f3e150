"""The log-probability of each token of a prompt, given the tokens before it."""

import dataclasses
import math

import numpy as np

from knover.backends.base import Backend, Pass
from knover.common.steps import Steps
from knover.data.batch import Sequences
from knover.data.record import Record
from knover.data.tokenizers.base import Tokenizer
from knover.decoding.log_probs import token_logprobs
from knover.decoding.pass_cost import PassCost
from knover.decoding.prompts import chunk_of
from knover.decoding.token_logprobs import TokenLogprob
from knover.models.outlines import GeneratorOutline


def prompt_logprobs(
    model: GeneratorOutline, backend: Backend, tokenizer: Tokenizer, record: Record, num_top: int, step_tokens: int
) -> Steps[list[TokenLogprob]]:
    """Of every token but the first, for a causal model. Each step runs the model on at most `step_tokens` tokens."""
    tokens = Sequences.of([record])
    inputs, cost = Pass(tokens, model.layout(tokens), tokens.ends - 1), PassCost(model.config, backend.is_on_gpu)
    cache = backend.cache(1, len(record), growth=0)
    found: list[TokenLogprob] = []
    start = 0
    while start < len(record) - 1:
        # Every token needs its logits here, which can cost as much again.
        stop = min(start + cost.chunk_length(math.ceil(step_tokens / 2), start), len(record) - 1)
        rows = np.arange(stop - start)
        chunk = dataclasses.replace(chunk_of(inputs, model.config, start, stop), wanted=rows)
        logits = backend.next_token_logits(chunk, cache)
        found += token_logprobs(logits, rows, tokens.token_ids[start + 1 : stop + 1], num_top, tokenizer)
        yield cost.of_prefill(2 * len(rows), stop)
        start = stop
    return found
