"""Constrained decoding: llguidance says which tokens can come next in a reply that must fit a grammar."""

import dataclasses
import string
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import llguidance
import numpy as np

from knover.data.tokenizers.base import Tokenizer
from knover.decoding.grammar import LIMITS
from knover.decoding.reply_format import ReplyFormat
from knover.models.layout import Bools

_SPECIAL = b"\xff"
"""llguidance's mark for a token that matches no text."""
_MOST_CLOSING_STEPS = 256
_STEPS_BETWEEN_RETRIES = 16
# The characters to try when closing unfinished JSON, in the order that ends it soonest.
_OTHERS = (string.ascii_letters + string.digits + string.punctuation + " \n").encode() + bytes(range(0x80, 0xF5))
_INSIDE_A_STRING = b'"x' + _OTHERS
_ELSEWHERE = b'}],:"\n<@.1/nf' + _OTHERS


class Vocabulary:
    """A tokenizer as llguidance needs it: the bytes of each token, and a way from bytes to tokens."""

    def __init__(self, tokenizer: Tokenizer, size: int, markers: Collection[int]) -> None:
        """`markers` are the control tokens that a reply may hold. They match the text that spells them."""
        self._tokenizer = tokenizer
        self._markers = markers
        self.eos_token_id, self.bos_token_id = tokenizer.eos_id, None
        self.end_ids = [ending[0] for ending in tokenizer.endings if len(ending) == 1]
        hidden = (tokenizer.control_ids - set(markers)) | set(self.end_ids)
        self.tokens: list[bytes] = []
        self.special_token_ids: list[int] = []
        self.ids: dict[bytes, int] = {}
        for token_id in range(size):
            text = tokenizer.bytes_of(token_id) if token_id in tokenizer.tokens and token_id not in hidden else b""
            if text and not text.startswith(_SPECIAL):
                self.tokens.append(text)
                self.ids[text] = token_id  # the last, since a piece comes after the byte that spells the same
            else:
                self.tokens.append(_SPECIAL + b"<[%d]>" % token_id)
                self.special_token_ids.append(token_id)
        self._longest = max(map(len, self.ids))
        self.compiled = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=self.end_ids)

    def __call__(self, text: bytes) -> list[int]:
        """The model's own tokens for a text, or the longest ones where its tokenizer would change the text."""
        ids = self._tokenizer.encode(text.decode(errors="replace"))
        has_marker = any(self.tokens[token_id] in text for token_id in self._markers)
        return ids if self.spell(ids) == text and not has_marker else self.longest_tokens(text)

    def spell(self, ids: Sequence[int]) -> bytes:
        return b"".join(self.tokens[token_id] for token_id in ids)

    def longest_tokens(self, text: bytes) -> list[int]:
        """Take the longest token at each place. It stops at a character that no token has."""
        ids, start = [], 0
        while start < len(text):
            ends = range(min(start + self._longest, len(text)), start, -1)
            end = next((end for end in ends if text[start:end] in self.ids), None)
            if end is None:
                break
            ids.append(self.ids[text[start:end]])
            start = end
        return ids


@dataclass(frozen=True)
class Guide:
    """A place in the grammar. It never changes, so samples and beams can share one.

    Where a reply must be JSON or a call, the guide also keeps the tokens that would close it from here. It writes
    them when the length limit leaves room for nothing else, so that even a reply that is cut short fits its schema.
    """

    vocabulary: Vocabulary
    form: ReplyFormat
    matcher: llguidance.LLMatcher
    written: bytes = b""
    closing: tuple[int, ...] | None = None
    """None if it is not known, or would not fit."""
    is_cut_short: bool = False

    @classmethod
    def of(cls, vocabulary: Vocabulary, form: ReplyFormat, grammar: str) -> "Guide":
        return cls(vocabulary, form, llguidance.LLMatcher(vocabulary.compiled, grammar, log_level=0, limits=LIMITS))

    @property
    def problem(self) -> str:
        """Why the reply cannot go on, or "" if it can."""
        return self.matcher.get_error().partition("\n")[0]

    def after_text(self, text: str) -> "Guide | None":
        """None if the grammar does not allow the text."""
        matcher, ids = self.matcher.deep_copy(), self.vocabulary.longest_tokens(text.encode())
        if self.vocabulary.spell(ids) != text.encode() or not matcher.consume_tokens(ids):
            return None
        return dataclasses.replace(self, matcher=matcher)

    def with_room(self, room: int) -> "Guide":
        """For the start of a reply that may have `room` tokens."""
        closing = self._find_closing()
        return dataclasses.replace(self, closing=closing if closing is not None and len(closing) <= room else None)

    def allowed(self) -> Bools:
        """[vocab_size]. At a dead end it allows the end token, and `problem` says why."""
        allowed = np.frombuffer(self.matcher.compute_logit_bias(), np.uint8) > 0
        if not allowed.any():
            allowed[self.vocabulary.eos_token_id] = True
        return allowed

    def follow(self, token_id: int, room: int) -> tuple[int, "Guide"]:
        """The token to write where the model chose `token_id`, and the place after it. `room` more may follow."""
        if not self.is_cut_short:
            after = self._after(token_id)
            if self.closing is not None and len(self.closing) <= room and after._is_closed_by(self.closing):
                return token_id, dataclasses.replace(after, closing=self.closing)  # as inside a string
            # A search that fails is the slowest kind, and will mostly fail again at the next token.
            is_worth_trying = self.closing is not None or room % _STEPS_BETWEEN_RETRIES == 0
            closing = after._find_closing() if is_worth_trying else None
            if closing is None or len(closing) <= room:
                return token_id, dataclasses.replace(after, closing=closing)
            if self.closing is None:
                return token_id, after
        token_id, *rest = self.closing or (self.vocabulary.eos_token_id,)
        return token_id, dataclasses.replace(self._after(token_id), closing=tuple(rest), is_cut_short=True)

    def _after(self, token_id: int) -> "Guide":
        if token_id in self.vocabulary.end_ids:
            return self
        matcher = self.matcher.deep_copy()
        matcher.consume_token(token_id)
        return Guide(self.vocabulary, self.form, matcher, self.written + self.vocabulary.tokens[token_id])

    def _is_closed_by(self, ids: tuple[int, ...]) -> bool:
        matcher = self.matcher.deep_copy()
        return matcher.try_consume_tokens(list(ids)) == len(ids) and matcher.is_accepting()

    def _find_closing(self) -> tuple[int, ...] | None:
        """A short way to finish: write what the grammar forces, and else the tag or character that closes most."""
        if self.form.allows_text:
            return None
        vocabulary, matcher, text = self.vocabulary, self.matcher.deep_copy(), b""
        for _ in range(_MOST_CLOSING_STEPS):
            if matcher.is_accepting():
                ids = vocabulary.longest_tokens(text)
                return tuple(ids) if vocabulary.spell(ids) == text else None
            ids = vocabulary.longest_tokens(matcher.compute_ff_bytes())
            if not ids:
                tag = self.form.missing_tag((self.written + text).decode(errors="replace"))
                ids = vocabulary.longest_tokens(tag.encode())
            if not ids or matcher.validate_tokens(ids) < len(ids):
                ids = vocabulary.longest_tokens(self._closing_character(matcher))
            if not ids or not matcher.consume_tokens(ids):
                return None
            text += vocabulary.spell(ids)
        return None

    def _closing_character(self, matcher: llguidance.LLMatcher) -> bytes:
        def is_allowed(character: bytes) -> bool:
            return character in self.vocabulary.ids and matcher.validate_tokens([self.vocabulary.ids[character]]) == 1

        order = _INSIDE_A_STRING if is_allowed(b"}") and is_allowed(b"]") else _ELSEWHERE
        return next(filter(is_allowed, (bytes([byte]) for byte in order)), b"")
