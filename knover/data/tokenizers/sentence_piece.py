"""Knover's tokenizer: SentencePiece cuts the text, and a vocabulary file numbers the pieces."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from pathlib import Path

import sentencepiece

from knover.common.errors import UserError, excerpt
from knover.common.reading import TextFile, read_entries
from knover.config.data_options import TokenizerOptions
from knover.data.message import ASSISTANT, Message
from knover.data.tokenizers.base import Tokenizer, TokenizerFile

WORD_START = "\u2581"
# A piece that no text produces. A model that has it was trained on text that was not normalised.
VERBATIM_MARK = "<knover:verbatim>"
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_ASCII_PUNCTUATION = str.maketrans({"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\u2014": "-"})
_MAX_SHARE_WITHOUT_ID = 0.1
_MAX_CACHED_WORDS, _MAX_CACHED_WORD_LENGTH = 32768, 64
# Knover's Python knew Unicode 11, and dropped later emoji along with the control characters.
# We do the same, but only where the vocabulary has no piece for them.
_LATER_EMOJI = re.compile(
    "[\U0001f6d5-\U0001f6df\U0001f6ed-\U0001f6ef\U0001f6fa-\U0001f6ff\U0001f7d9-\U0001f7ff\U0001f90c-\U0001f90f"
    "\U0001f93f\U0001f971\U0001f972\U0001f977-\U0001f979\U0001f97b\U0001f9a3-\U0001f9af\U0001f9ba-\U0001f9bf"
    "\U0001f9c3-\U0001f9cf\U0001fa70-\U0001faff]"
)


class _WordCache(dict[str, list[int]]):
    """The ids of each word. It stays small whatever a server's clients send."""

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode

    def __missing__(self, word: str) -> list[int]:
        ids = self._encode(word)
        if len(self) >= _MAX_CACHED_WORDS:
            self.clear()
        if len(word) <= _MAX_CACHED_WORD_LENGTH:
            self[word] = ids
        return ids


class SentencePieceTokenizer(Tokenizer):
    record_style = "knover"

    def __init__(self, options: TokenizerOptions) -> None:
        self._options = options
        self._model = _read_model(Path(options.spm_model_file))
        self._pieces = frozenset(self._model.id_to_piece(list(range(len(self._model)))))
        self.vocabulary = read_vocabulary(Path(options.vocab_path), self._pieces)
        self.tokens = {token_id: token for token, token_id in self.vocabulary.items()}
        self._check_that_files_match()
        self.bos_id = self._special_id("BOS", self._model.bos_id())
        self.eos_id = self._special_id("EOS", self._model.eos_id())
        self.unk_id = self._special_id("UNK", self._model.unk_id())
        self.mask_id = self.vocabulary.get("[MASK]")

        if self._model.is_control(self._model.piece_to_id(VERBATIM_MARK)):
            self.option_defaults = {"do_normalization": False}

        self._specials = self._read_specials()
        longest_first = sorted(self._specials, key=lambda special: (-len(special), special))
        self._special_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})") if self._specials else None
        self._encode_word = _WordCache(self._encode_uncached).__getitem__
        self.files = {
            "vocab_path": _lines_file(
                "vocab.txt", (f"{token}\t{token_id}" for token, token_id in self.vocabulary.items())
            ),
            "spm_model_file": TokenizerFile("spm.model", self._model.serialized_model_proto()),
        }
        if self._specials:
            self.files["specials_path"] = _lines_file("specials.txt", longest_first)

    def pieces(self, text: str) -> list[str]:
        text = " ".join(text.split())
        if self._options.do_normalization and not text.isascii():
            text = "".join(char for char in unicodedata.normalize("NFKD", text) if not unicodedata.combining(char))
        if self._options.do_lower_case:
            text = text.lower()
        pieces: list[str] = []
        for part in self._special_pattern.split(text) if self._special_pattern else [text]:
            pieces += [part] if part in self._specials else self._model.encode(self._cleaned(part), out_type=str)
        return pieces

    def encode(self, text: str) -> list[int]:
        if not self._words_are_independent:
            return self._encode_uncached(text)
        ids: list[int] = []
        for word_ids in map(self._encode_word, text.split()):
            ids += word_ids
        return ids

    def _encode_uncached(self, text: str) -> list[int]:
        return self._ids_of(self.pieces(text))

    @cached_property
    def _words_are_independent(self) -> bool:
        """Whether a text's pieces are those of its words, so that words can be cached. True of nearly every model."""
        spans_words = any(WORD_START in piece[1:] for piece in self._pieces) or any(
            " " in item for item in self._specials
        )
        joins_plainly = self._model.encode(" a  b ") == self._model.encode("a") + self._model.encode("b")
        return joins_plainly and WORD_START in self._pieces and not spans_words

    def decode(self, ids: Iterable[int]) -> str:
        return self._join_pieces(self.pieces_of(ids))

    def bytes_of(self, token_id: int) -> bytes:
        return self._bytes_of(self.tokens.get(token_id, "")).replace(WORD_START.encode(), b" ")

    @cached_property
    def control_ids(self) -> frozenset[int]:
        """Also what the vocabulary file adds to the model's pieces, such as [MASK]."""
        marks = {self.bos_id, self.eos_id, self.unk_id}
        for token_id, token in self.tokens.items():
            is_piece = token in self._pieces and not self._model.is_control(self._model.piece_to_id(token))
            if not is_piece and token not in self._specials:
                marks.add(token_id)
        return frozenset(marks)

    def ids_of_turn(self, turn: Message) -> list[int]:
        return self._ids_of(turn.content.split()) if turn.is_tokenized else self.encode(turn.content)

    def turn_of(self, ids: Iterable[int], role: int | None) -> Message:
        """The message keeps the pieces, because encoding its text again might not give the ids that the model wrote."""
        return Message(ASSISTANT, " ".join(self.pieces_of(ids)), role, is_tokenized=True)

    def text_of(self, turn: Message) -> str:
        return self._join_pieces(turn.content.split()) if turn.is_tokenized else turn.content

    def _ids_of(self, pieces: Iterable[str]) -> list[int]:
        return [self.vocabulary.get(piece, self.unk_id) for piece in pieces]

    def _join_pieces(self, pieces: Iterable[str]) -> str:
        text = b"".join(map(self._bytes_of, pieces)).decode(errors="replace")
        return " ".join(text.replace(WORD_START, " ").split())

    def _bytes_of(self, piece: str) -> bytes:
        if byte := _BYTE_PIECE.fullmatch(piece):  # a character without a piece of its own is spelt in bytes
            return bytes.fromhex(byte[1])
        return (f" {piece}" if piece in self._specials else piece).encode()

    def _cleaned(self, text: str) -> str:
        if not self._options.do_normalization or (text.isascii() and text.isprintable()):
            return text
        return "".join(filter(self._is_kept, text.translate(_ASCII_PUNCTUATION)))

    def _is_kept(self, char: str) -> bool:
        if _LATER_EMOJI.match(char):
            return char in self.vocabulary
        return char != "\ufffd" and not unicodedata.category(char).startswith("C")

    def _special_id(self, role: str, model_id: int) -> int:
        piece = self._model.id_to_piece(model_id) if model_id >= 0 else ""
        if piece not in self.vocabulary:
            raise UserError(
                f"The tokenizer has no {role} token: {self._options.spm_model_file} must define one, "
                f"and {self._options.vocab_path} must list it."
            )
        return self.vocabulary[piece]

    def _check_that_files_match(self) -> None:
        pieces = self._pieces
        unlisted = sum(piece not in self.vocabulary for piece in pieces)
        if unlisted > _MAX_SHARE_WITHOUT_ID * len(pieces):
            raise UserError(
                f"vocab_path {self._options.vocab_path} lacks {unlisted} of the {len(pieces)} pieces of spm_model_file "
                f"{self._options.spm_model_file}. Take both files from the same tokenizer."
            )

    def _read_specials(self) -> frozenset[str]:
        if not self._options.specials_path:
            return frozenset()
        specials = set()
        for number, line in read_entries(Path(self._options.specials_path)):
            special = line.split("\t")[0]
            if special not in self.vocabulary:
                raise UserError(
                    f"{self._options.specials_path}, line {number}: {excerpt(special)} is not in "
                    f"{self._options.vocab_path}. Add it there, or remove it here."
                )
            specials.add(special)
        return frozenset(specials)


def read_vocabulary(path: Path, pieces: Collection[str]) -> dict[str, int]:
    """The id of each token, in file order. A token without an id gets its index among the lines that are not blank."""
    ids: dict[str, int] = {}
    file = TextFile(path)
    file.may_be_joined = False  # U+FEFF can be a token
    stripped = ((number, line.strip(" ").rstrip("\t ")) for number, line in file)
    lines = [(number, line) for number, line in stripped if line]
    for index, (number, line) in enumerate(lines):
        token, tab, given_id = (part.strip(" ") for part in line.partition("\t"))
        if tab and not (given_id.isdecimal() and len(given_id) < 9):
            raise UserError(f"{path}, line {number}: expected a token, a tab and its id, found {excerpt(line)}.")
        if token not in pieces and token.startswith('"') and token.endswith('"'):  # a spreadsheet may have quoted it
            unquoted = token[1:-1].replace('""', '"')
            if unquoted in pieces:
                token = unquoted
        ids.pop(token, None)  # a repeated token moves to the end, because decoding uses the last token of an id
        ids[token] = int(given_id) if tab else index
    if not ids:
        raise UserError(f"{path} is empty. vocab_path needs one token on each line.")
    return ids


def _read_model(path: Path) -> sentencepiece.SentencePieceProcessor:
    model = sentencepiece.SentencePieceProcessor()
    try:
        model.LoadFromSerializedProto(path.read_bytes())
    except (OSError, RuntimeError):
        raise UserError(f"spm_model_file: {path} is not a SentencePiece model. Name the .model file.") from None
    return model


def _lines_file(name: str, lines: Iterable[str]) -> TokenizerFile:
    return TokenizerFile(name, "".join(f"{line}\n" for line in lines).encode())
