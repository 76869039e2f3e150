"""The builder that a tokenizer's model expects."""

from collections.abc import Callable

from knover.config.data_options import RecordOptions
from knover.data.builders.base import RecordBuilder
from knover.data.builders.chat_style import ChatBuilder
from knover.data.builders.knover_style import KnoverBuilder
from knover.data.builders.pair_style import PairBuilder
from knover.data.tokenizers.base import Tokenizer

_BUILDERS: dict[str, Callable[[Tokenizer, RecordOptions], RecordBuilder]] = {
    "knover": KnoverBuilder,
    "chat": ChatBuilder,
    "pair": PairBuilder,
}


def make_builder(tokenizer: Tokenizer, options: RecordOptions) -> RecordBuilder:
    return _BUILDERS[tokenizer.record_style](tokenizer, options)
