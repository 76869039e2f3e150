"""The input of a sentence encoder: a prompt and one text, between the tokenizer's special tokens."""

from knover.config.embedding_options import EmbeddingOptions
from knover.data.record import CONTEXT_TYPE, Record
from knover.data.tokenizers.base import Tokenizer
from knover.retrieval.base import TextKind

# No token is this long, so the rest of a huge text need not be tokenized only to be cut.
_MOST_CHARACTERS_PER_TOKEN = 100


class TextRecords:
    def __init__(self, tokenizer: Tokenizer, options: EmbeddingOptions, positions: int) -> None:
        self.max_tokens = min(options.max_text_len or positions, positions)
        self._tokenizer = tokenizer
        self._options = options
        self._prompts = {"query": options.query_prompt, "passage": options.passage_prompt, "text": options.text_prompt}

    def build(self, text: str, kind: TextKind) -> tuple[Record, bool]:
        """Also whether the text lost its end. `Record.reply_start` is the first token that is pooled."""
        opening, closing = self._tokenizer.frame
        prompt = self._prompts[kind]
        ids = self._ids(prompt + text[: self.max_tokens * _MOST_CHARACTERS_PER_TOKEN])
        room = max(self.max_tokens - len(opening) - len(closing), 1)
        tokens = [*opening, *ids[:room], *closing] or [self._tokenizer.eos_id]
        first_pooled = 0
        if prompt and not self._options.pool_prompt:
            first_pooled = min(len(opening) + len(self._ids(prompt)), len(tokens) - 1)
        size = len(tokens)
        return Record(tokens, [CONTEXT_TYPE] * size, list(range(size)), None, first_pooled), len(ids) > room

    def _ids(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()  # JSON lets half characters through
        return self._tokenizer.encode(text.lower() if self._options.lower_case_texts else text)
