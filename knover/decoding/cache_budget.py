"""How much is decoded at once. Samples, beams and latent values multiply a batch, so the cache has its own bound."""

from knover.backends.base import Backend
from knover.config.decoding_options import DecodingOptions
from knover.runtime import device

_USUAL_REPLY_LENGTH = 24
_CPU_LIMIT = 12288
"""A CPU gains no speed from a larger batch."""
# A cache has spare positions, and exists twice while it is compacted. The weights need room too.
_SHARE_OF_MEMORY = 1 / 8


def cache_budget(options: DecodingOptions, backend: Backend, vocab_size: int) -> int:
    """In tokens. A context that needs more is still decoded, alone."""
    return tokens_that_fit(options, backend.cache_bytes_per_token, vocab_size, backend.is_on_gpu)


def tokens_that_fit(options: DecodingOptions, cache_bytes_per_token: float, vocab_size: int, is_on_gpu: bool) -> int:
    if options.mem_efficient:
        return 1
    if options.max_cache_tokens:
        return options.max_cache_tokens
    logit_bytes_per_token = 4 * vocab_size / _USUAL_REPLY_LENGTH  # each reply has a row of logits
    bytes_per_token = cache_bytes_per_token + logit_bytes_per_token
    tokens = max(int(_SHARE_OF_MEMORY * device.total_memory_bytes() / bytes_per_token), 1)
    return tokens if is_on_gpu else min(tokens, _CPU_LIMIT)


def replies_per_prompt(options: DecodingOptions) -> int:
    return options.beam_size if options.decoding_strategy == "beam_search" else options.num_samples


def expected_cache_tokens(prompt_length: int, options: DecodingOptions) -> int:
    return prompt_length + replies_per_prompt(options) * min(options.max_dec_len, _USUAL_REPLY_LENGTH)
