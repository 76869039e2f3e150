"""The bytes that a token of a tokenizer.json stands for. The library gives only text, without half characters."""

import re

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}


_BYTE_OF_CHARACTER = _byte_level_alphabet()


def token_bytes(token: str, decoder: str) -> bytes:
    """`decoder` is the JSON text of the tokenizer's decoder, which names its steps."""
    if "ByteLevel" in decoder and all(char in _BYTE_OF_CHARACTER for char in token):
        return bytes(_BYTE_OF_CHARACTER[char] for char in token)
    if "ByteFallback" in decoder and (byte := _BYTE_TOKEN.fullmatch(token)):
        return bytes.fromhex(byte[1])
    if "WordPiece" in decoder:
        return (token[2:] if token.startswith("##") else f" {token}").encode()
    return token.replace("\u2581", " ").encode()
