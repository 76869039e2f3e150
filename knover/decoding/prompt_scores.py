"""The log-probability of each token of a prompt, given the tokens before it."""

import numpy as np

from knover.backends.base import Backend, Pass
from knover.common.steps import Steps
from knover.data.batch import Sequences
from knover.data.record import Record
from knover.data.tokenizers.base import Tokenizer
from knover.decoding.log_probs import token_logprobs
from knover.decoding.token_logprobs import TokenLogprob
from knover.models.unified_transformer import UnifiedTransformer


def prompt_logprobs(
    model: UnifiedTransformer, backend: Backend, tokenizer: Tokenizer, record: Record, num_top: int, step_tokens: int
) -> Steps[list[TokenLogprob]]:
    """Of every token but the first, for a causal model. Each step runs the model on at most `step_tokens` tokens."""
    tokens = Sequences.of([record])
    layout = model.layout(tokens)
    cache = backend.cache(1, layout.width, growth=0)
    found: list[TokenLogprob] = []
    for start in range(0, len(record) - 1, step_tokens):
        places = np.arange(start, min(start + step_tokens, len(record) - 1))
        rows = np.arange(len(places))
        logits = backend.next_token_logits(Pass(tokens.at(places), layout.only(places), rows), cache)
        found += token_logprobs(logits, rows, tokens.token_ids[places + 1], num_top, tokenizer)
        yield len(places)
    return found
