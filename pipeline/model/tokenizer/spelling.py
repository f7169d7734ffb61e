"""The two ways in which a vocabulary writes raw bytes as printable token names."""

import re

SPACE_MARK = "▁"  # SentencePiece's space

# Byte-level BPE: a visible Latin-1 byte stands for itself, and the rest take U+0100 onwards.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(0x100)) - set(_VISIBLE))
BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(_HIDDEN)
}

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def byte_level_bytes(name: str) -> bytes:
    try:
        return bytes([BYTE_OF_LETTER[letter] for letter in name])
    except KeyError:  # outside the alphabet, so the name is plain text
        return name.encode()


def sentencepiece_bytes(name: str) -> bytes:
    if byte := _BYTE_PIECE.fullmatch(name):
        return bytes.fromhex(byte[1])
    return name.replace(SPACE_MARK, " ").encode()
