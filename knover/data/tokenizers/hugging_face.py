"""A pretrained model's tokenizer.json, with the settings and the chat template that lie beside it."""

import copy
import json
import re
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from knover.common.errors import UserError
from knover.common.reading import read_json_object
from knover.config.data_options import TokenizerOptions
from knover.data.chat_template import LITERAL, ChatTemplate, Rendered, protected
from knover.data.dialogue import RowError
from knover.data.message import ASSISTANT, USER, Message
from knover.data.templates.choice import (
    choose_date,
    choose_template,
    is_plain,
    read_template,
    with_settings,
    without_setting,
)
from knover.data.templates.named import PLAIN_NEXT_TURN
from knover.data.tokenizers.added_tokens import add_tokens, end_of_turn_tokens, named_tokens
from knover.data.tokenizers.base import LONG_TEXT, Tokenizer, TokenizerFile
from knover.data.tokenizers.token_bytes import token_bytes
from knover.data.tokenizers.tokenizer_json import read_tokenizer_json

_SETTINGS, _GENERATION = "tokenizer_config.json", "generation_config.json"
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "cls_token", "sep_token", "mask_token")
# Older models leave these to their tokenizer's class.
_DEFAULT_TOKENS = {"eos_token": ("<|endoftext|>", "</s>"), "mask_token": ("[MASK]", "<mask>")}
# A template may write the mark as an escape, inside JSON.
_LITERAL_MARK = re.compile(f"{LITERAL}|{re.escape(json.dumps(LITERAL)[1:-1])}")
_CACHED_CHATS = 8  # a row is encoded to see which replies it can teach, and again to be built


class EncodedChat(NamedTuple):
    ids: list[int]
    spans: list[range]
    """Which tokens hold each message's own text."""
    text: str
    text_spans: list[range]
    """Which characters hold it."""
    ends: list[int]
    """Where in the text each token ends."""


class HuggingFaceTokenizer(Tokenizer):
    special_tokens: dict[str, str]
    """The token of each role that the model has one for, such as `pad_token`."""
    control_tokens: set[str]
    """The tokens that only the chat template may write. In a message they are encoded as ordinary text."""

    def __init__(self, options: TokenizerOptions) -> None:
        self._path = Path(options.vocab_path)
        self._short_text_lock, self._long_text_lock = threading.Lock(), threading.Lock()
        self._long_text_tokenizer = cache(self._copy_of_tokenizer)
        self._content = read_tokenizer_json(self._path)
        try:
            definition = json.loads(self._content)
            self._tokenizer = tokenizers.Tokenizer.from_str(self._content.decode("utf-8-sig"))
        except Exception:  # the library raises nothing more specific
            raise UserError(
                f"vocab_path: {self._path} is not a tokenizer.json. To use the model's own, unset vocab_path."
            ) from None
        self.first_added_id = add_tokens(self._tokenizer, options)
        if self.first_added_id is not None:
            self._content = self._tokenizer.to_str().encode()
        self._eot_tokens = end_of_turn_tokens(options)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self.vocabulary = self._tokenizer.get_vocab()
        self.tokens = {token_id: token for token, token_id in self.vocabulary.items()}
        self._settings = (
            self._read_beside("special_tokens_map.json") | self._read_beside(_SETTINGS) | named_tokens(options)
        )
        self.special_tokens = self._find_special_tokens()
        self._register_control_tokens([*self.special_tokens.values(), *self._eot_tokens])
        self._decoder_steps = json.dumps(definition.get("decoder"))
        self._bytes_by_id: dict[int, bytes] = {}
        model = definition["model"]
        if model.get("unk_token") in self.vocabulary:
            self.unk_id = self.vocabulary[model["unk_token"]]
        elif model.get("unk_id") is not None:  # a Unigram model gives the id
            self.unk_id = model["unk_id"]

        # An encoder's tokenizer puts [CLS] and [SEP] around a text, and more than those around a pair.
        frame = self._frame = self._tokenizer.encode("").ids
        pair = self._tokenizer.encode("", "").ids
        if len(frame) == 2 and len(pair) > 2 and not self._template_source():
            self.record_style = "pair"
            if options.chat_template:
                raise UserError(
                    f"chat_template: {self._path.parent} is an encoder, which has no use for one. Unset it."
                )
            self.bos_id, self.eos_id = frame
            self.mask_id = self.vocabulary.get(self.special_tokens.get("mask_token", ""))
        else:
            self.record_style = "chat"
            try:
                self._start_chat(options, adds_bos=bool(frame) and "bos_token" in self.special_tokens)
            except RowError as error:
                origin = "chat_template" if options.chat_template else self._path.parent
                raise UserError(f"{origin}: {error} Mend it, or name another in chat_template.") from None
        self.files = self._files()

    def special_token_id(self, role: str) -> int | None:
        return self.vocabulary[self.special_tokens[role]] if role in self.special_tokens else None

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._encoding(text, as_text=True).ids
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        text: str = self._tokenizer.decode(list(ids), skip_special_tokens=True)
        return text.strip()

    def spell(self, ids: Iterable[int]) -> str:
        text: str = self._tokenizer.decode(list(ids), skip_special_tokens=False)
        return text

    def bytes_of(self, token_id: int) -> bytes:
        if token_id not in self._bytes_by_id:
            token = self.tokens.get(token_id, "")
            is_added = token_id in self._added_ids
            self._bytes_by_id[token_id] = token.encode() if is_added else token_bytes(token, self._decoder_steps)
        return self._bytes_by_id[token_id]

    @cached_property
    def _added_ids(self) -> frozenset[int]:
        """These are matched in the text as they are spelt, unless they are SentencePiece's runs of spaces."""
        added = self._tokenizer.get_added_tokens_decoder()
        return frozenset(token_id for token_id, token in added.items() if token.content.strip("\u2581"))

    @cached_property
    def control_ids(self) -> frozenset[int]:
        return frozenset(self.vocabulary[token] for token in self.control_tokens)

    def encode_raw(self, text: str) -> list[int]:
        """As transformers encodes a prompt: control tokens count as such, and BOS leads if the model uses one."""
        ids: list[int] = self._encoding(text, as_text=False).ids
        start = [token_id for token_id in self._frame[:1] if token_id == self.special_token_id("bos_token")]
        return ids if ids[:1] == start else start + ids

    def with_template_variables(self, variables: Mapping[str, Any]) -> "HuggingFaceTokenizer":
        """A copy whose template gets these variables, in place of any values from chat_template_kwargs."""
        source = self.template.source
        for name in variables:
            source = without_setting(source, name)
        other = copy.copy(self)
        other.template = ChatTemplate(
            source, self.special_tokens, self.template.today, protected(dict(variables), self._control_pattern)
        )
        other._recent_chats = lru_cache(_CACHED_CHATS)(other._encode_chat)
        return other

    def shorten(self, text: str, tokens: int, keep_end: bool) -> str:
        """The start or the end of a text that has about `tokens` tokens. It is never cut inside a character."""
        offsets = self._encoding(text, as_text=True).offsets
        if len(offsets) <= tokens:
            return text
        if keep_end:
            _, end_of_last_dropped = offsets[-tokens - 1]
            return text[end_of_last_dropped:].strip()
        start_of_first_dropped, _ = offsets[tokens]
        return text[:start_of_first_dropped].strip()

    def encode_chat(self, messages: Sequence[Message], for_reply: bool, tools: str = "") -> EncodedChat:
        """The template's text as tokens. With `for_reply`, it ends where the assistant starts to write."""
        return self._recent_chats(tuple(messages), for_reply, tools)

    def forget_chats(self) -> None:
        self._recent_chats.cache_clear()

    def _encode_chat(self, messages: Sequence[Message], for_reply: bool, tools: str) -> EncodedChat:
        rendered = self.template.render(messages, for_reply, tools, self._control_pattern)
        text, text_spans, literals = _without_literal_marks(rendered, self._control_pattern)
        ids: list[int] = []
        starts: list[int] = []
        ends: list[int] = []
        for run, as_text in self._runs(text, literals):
            encoding = self._encoding(text[run.start : run.stop], as_text)
            offsets = encoding.offsets
            ids += encoding.ids
            starts += [run.start + start for start, _ in offsets]
            ends += [run.start + end for _, end in offsets]
        spans = []
        for message, span in zip(messages, text_spans, strict=True):
            first = bisect_right(ends, span.start)
            if message.role == ASSISTANT and self._reply_writes_its_space and first and self._is_space(ids[first - 1]):
                first -= 1  # the space before a reply is the reply's, even where it is a token of its own
            spans.append(range(first, max(first, bisect_left(starts, span.stop))) if span else range(0))
        return EncodedChat(ids, spans, text, text_spans, ends)

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        framed = self._tokenizer.encode("a")
        own = [place for place, sequence in enumerate(framed.sequence_ids) if sequence is not None]
        return framed.ids[: own[0]], framed.ids[own[-1] + 1 :]

    @cached_property
    def endings(self) -> list[tuple[int, ...]]:
        endings: list[tuple[int, ...]] = [(token_id,) for token_id in self.stop_ids]
        if self._has_plain_format:  # until it is fine-tuned, such a model goes on to write the user's turn
            endings.append(tuple(self.encode("." + PLAIN_NEXT_TURN)[len(self.encode(".")) :]))
        return endings

    def _is_space(self, token_id: int) -> bool:
        """Whether a token is one space, as byte-level BPE or SentencePiece writes it."""
        return self.tokens[token_id] in ("\u0120", "\u2581")

    def _encoding(self, text: str, as_text: bool) -> Any:
        """Any thread may call it. A long text has a tokenizer of its own, so that short ones do not wait for it."""
        if len(text) < LONG_TEXT:
            with self._short_text_lock:
                self._tokenizer.encode_special_tokens = as_text
                return self._tokenizer.encode(text, add_special_tokens=False)
        with self._long_text_lock:
            tokenizer = self._long_text_tokenizer()
            tokenizer.encode_special_tokens = as_text
            return tokenizer.encode_batch([text], add_special_tokens=False)[0]  # unlike `encode`, it releases the GIL

    def _copy_of_tokenizer(self) -> Any:
        with self._short_text_lock:
            return copy.deepcopy(self._tokenizer)

    def _runs(self, text: str, literals: set[int]) -> list[tuple[range, bool]]:
        """Stretches to encode, each with whether control tokens in it are text. `literals` is where those start."""
        if not literals:
            return [(range(len(text)), False)]
        markers = [match for match in self._control_pattern.finditer(text) if match.start() not in literals]
        edges = [0, *(edge for match in markers for edge in match.span()), len(text)]
        # Only the stretches that need it stand alone: some tokenizers put a space before whatever they are given.
        alone = [
            edge
            for start, stop in zip(edges[::2], edges[1::2], strict=True)
            if self._control_pattern.search(text, start, stop)
            for edge in (start, stop)
        ]
        return [(range(*run), index % 2 == 1) for index, run in enumerate(pairwise([0, *alone, len(text)]))]

    def _read_beside(self, name: str) -> dict[str, Any]:
        path = self._path.with_name(name)
        return read_json_object(path) if path.is_file() else {}

    def _find_special_tokens(self) -> dict[str, str]:
        named = {}
        for role in _ROLES:
            given = self._settings.get(role)
            if isinstance(given, dict):
                given = given.get("content")
            for token in (given, *_DEFAULT_TOKENS.get(role, ())):
                if token in self.vocabulary:
                    named[role] = str(token)
                    break
        return named

    def _register_control_tokens(self, more: Iterable[str]) -> None:
        """Set control_tokens to the tokens that tokenizer.json marks as special, and to `more`."""
        controls = {token.content for token in self._tokenizer.get_added_tokens_decoder().values() if token.special}
        unregistered = sorted(set(more) - controls)
        self._tokenizer.add_special_tokens(
            [tokenizers.AddedToken(token, special=True, normalized=False) for token in unregistered]
        )
        self.control_tokens = controls.union(unregistered)
        longest_first = sorted(self.control_tokens, key=len, reverse=True)
        self._control_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def _template_source(self) -> str:
        path = self._path.with_name("chat_template.jinja")
        if path.is_file():
            return read_template(path)
        source = self._settings.get("chat_template") or ""
        if isinstance(source, list):
            return next((str(item["template"]) for item in source if item.get("name") == "default"), "")
        return str(source)

    def _start_chat(self, options: TokenizerOptions, adds_bos: bool) -> None:
        """Load the chat template, and find out from a sample conversation which tokens mark and end its turns."""
        source = choose_template(options.chat_template, self._template_source(), self.vocabulary, adds_bos)
        source = with_settings(source, options.chat_template_kwargs)
        self._has_plain_format = is_plain(source)
        self.template = ChatTemplate(source, self.special_tokens, choose_date(options.template_date))
        if self.template.prints_date:
            self.template_date = self.template.today.isoformat()
        self._recent_chats = lru_cache(_CACHED_CHATS)(self._encode_chat)
        listed = self._read_beside(_GENERATION).get(
            "eos_token_id", self._read_beside("config.json").get("eos_token_id")
        )
        stop_ids = [
            self.vocabulary.get(self.special_tokens.get("eos_token", "")),
            *(self.vocabulary[token] for token in self._eot_tokens),
            *(listed if isinstance(listed, list) else [listed]),
        ]
        self._reply_writes_its_space = False
        turns = [Message(USER, "Hi"), Message(ASSISTANT, "Hello"), Message(USER, "Bye")]
        # Some models do not flag their role markers as special. Text must not be able to spell those either.
        markers = set(self._encode_chat(turns, False, "").ids) & set(self._tokenizer.get_added_tokens_decoder())
        self._register_control_tokens(token for token in self.pieces_of(markers) if token.strip("\n\t \u2581"))
        probe = self._encode_chat(turns, True, "")
        self._reply_writes_its_space = not self._is_space(probe.ids[-1])
        between = probe.ids[probe.spans[1].stop : probe.spans[2].start]
        # The end of a turn is the control token that follows the assistant's text.
        closing = next((token_id for token_id in between if self.tokens[token_id] in self.control_tokens), None)
        candidates: list[Any] = [closing, *stop_ids]
        self.stop_ids: list[int] = [token_id for token_id in dict.fromkeys(candidates) if token_id in self.tokens]
        if not self.stop_ids:
            raise RowError(f"nothing ends a turn: {_SETTINGS} names no eos_token.")
        self.eos_id = self.stop_ids[0]

    def _files(self) -> dict[str, TokenizerFile]:
        def json_file(name: str, content: dict[str, Any]) -> TokenizerFile:
            return TokenizerFile(name, json.dumps(content, indent=2).encode() + b"\n")

        files = {"vocab_path": TokenizerFile("tokenizer.json", self._content)}
        settings = self._settings | self.special_tokens
        if self.record_style == "chat":
            settings["chat_template"] = self.template.source
            files["generation"] = json_file(
                _GENERATION, self._read_beside(_GENERATION) | {"eos_token_id": self.stop_ids}
            )
        return files | {"settings": json_file(_SETTINGS, settings)}


def _without_literal_marks(rendered: Rendered, controls: re.Pattern[str]) -> tuple[str, list[range], set[int]]:
    """The text and the spans without the marks, and where the marked control tokens now start."""
    text, spans = rendered
    marks = [mark for mark in _LITERAL_MARK.finditer(text) if mark[0] == LITERAL or controls.match(text, mark.end())]
    if not marks:
        return text, spans, set()
    mark_starts = [mark.start() for mark in marks]
    removed = [0, *accumulate(len(mark[0]) for mark in marks)]

    def moved(place: int) -> int:
        return place - removed[bisect_left(mark_starts, place)]

    edges = [0, *(edge for mark in marks for edge in mark.span()), len(text)]
    plain = "".join(text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True))
    return plain, [range(moved(span.start), moved(span.stop)) for span in spans], set(map(moved, mark_starts))
