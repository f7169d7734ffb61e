"""The two algorithms that cut text into tokens, and the ways in which tokens are named.

A name writes raw bytes as printable text, in byte-level BPE's way or in SentencePiece's.
"""

import logging
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property

import tokenizers
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
from tokenizers import AddedToken

from pipeline.errors import InputError

# These end a reply, whether or not a model's files list them as such.
_END_OF_TURN = {
    "</s>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<|end|>",
    "<|EOT|>",
    "<|END_OF_TURN_TOKEN|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",  # with which Gemma 4 waits for a call's result
    "<｜end▁of▁sentence｜>",
    "<｜hy_eos｜>",
    "<｜hy_eos:opensource｜>",
    "[e~[",
    "[EOS]",
    "[EOT]",
}
# After one of these, a code model goes on with another file.
END_OF_FILE = {
    "<|file_sep|>",
    "<|file_separator|>",
    "<file_sep>",
    "<|repo_name|>",
    "<repo_name>",
    "<reponame>",
    "<|fim_pad|>",
    "<fim_pad>",
    "<fim-pad>",
    "<EOT>",
    "▁<EOT>",
}
DSML = "｜DSML｜"  # the token in each tag of DeepSeek's calls

_SPACE_MARK = "▁"  # SentencePiece's space

# Byte-level BPE: a visible Latin-1 byte stands for itself, and the rest take U+0100 onwards.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(0x100)) - set(_VISIBLE))
_BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(_HIDDEN)
}
_LETTER_OF_BYTE = {byte: letter for letter, byte in _BYTE_OF_LETTER.items()}

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Inside a token's name, it makes the name ordinary text. No valid Unicode holds a lone surrogate.
AS_TEXT = "\ud800"
logger = logging.getLogger(__name__)
_SEPARATOR = secrets.token_hex(16)  # an added token that no text holds
Piece = ModelProto.SentencePiece


def byte_level_bytes(name: str) -> bytes:
    try:
        return bytes([_BYTE_OF_LETTER[letter] for letter in name])
    except KeyError:  # outside the alphabet, so the name is plain text
        return name.encode()


def byte_level_name(data: bytes) -> str:
    return data.decode("latin-1").translate(_LETTER_OF_BYTE)


def merges_by_rank(names: Sequence[str]) -> list[tuple[str, str]]:
    """For tokens in tiktoken's order, where any two that spell a third merge at its rank."""
    known = set(names)
    cuts = ((name[:at], name[at:]) for name in names for at in range(1, len(name)))
    return [(left, right) for left, right in cuts if left in known and right in known]


def ends_of_turn(names: Collection[str]) -> set[str]:
    """The well-known names that end a turn, in a vocabulary that has these."""
    if "<end_of_turn>" in names or "<turn|>" in names:  # to Gemma, `</s>` is the HTML tag
        return _END_OF_TURN - {"</s>"}
    if "<|observation|>" in names:  # GLM ends its turn by beginning the next
        return _END_OF_TURN | {"<|user|>", "<|observation|>"}
    return _END_OF_TURN


def _sentencepiece_bytes(name: str) -> bytes:
    if byte := _BYTE_PIECE.fullmatch(name):
        return bytes.fromhex(byte[1])
    return name.replace(_SPACE_MARK, " ").encode()


class AddedTokens:
    """Finds a vocabulary's added tokens in a text, and has the runs between them encoded."""

    def __init__(self, entries: Mapping[int, AddedToken]) -> None:
        self.entries = entries
        self.ids = {entry.content: token for token, entry in entries.items() if entry.content}

    def encode(self, text: str, encode_run: Callable[[str, bool], list[int]]) -> list[int]:
        """`encode_run` gets each run of text between these tokens, and whether it is the first."""
        parts = self._pattern.split(text)  # run, added token, run, ..., run
        between = [self.ids[name] for name in parts[1::2]]
        tokens: list[int] = []
        for index, run in enumerate(parts[::2]):
            if index > 0 and self.entries[between[index - 1]].rstrip:
                run = run.lstrip()
            if index < len(between) and self.entries[between[index]].lstrip:
                run = run.rstrip()
            tokens += encode_run(run.replace(AS_TEXT, ""), index == 0)
            tokens += between[index : index + 1]
        return tokens

    def within(self, text: str) -> list[int]:
        """Those whose names the text holds."""
        return [self.ids[name] for name in self._pattern.findall(text)]

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(f"({any_of(self.ids)})")


def any_of(names: Iterable[str]) -> str:
    """A pattern for the longest that matches. Grouped by first letter: Gemma has thousands."""
    rests: dict[str, list[str]] = {}
    for name in sorted(names, key=len, reverse=True):
        rests.setdefault(name[0], []).append(re.escape(name[1:]))
    groups = [f"{re.escape(first)}(?:{'|'.join(rest)})" for first, rest in rests.items()]
    return "|".join(groups) or "(?!)"


def is_tag(name: str) -> bool:
    """Whether it is written as markup is, as `<s>` and `[INST]` are, unlike a run of spaces."""
    return bool(re.fullmatch(r"<.+>|\[.+\]", name))


def looks_like_control(name: str) -> bool:
    """Files often type such a token as text. DeepSeek's own does so with its roles."""
    return bool(re.fullmatch(rf"<[|｜][\w▁:]+[|｜]>|<(start|end)_of_turn>|{DSML}", name))


def _is_markup(entry: AddedToken) -> bool:
    return bool(entry.special or is_tag(entry.content) or entry.content == DSML)


class TokenizersVocabulary:
    """A Vocabulary run by the `tokenizers` library: every kind of BPE that has merges."""

    def __init__(
        self, backend: tokenizers.Tokenizer, byte_level: bool, outputs: dict[int, bytes]
    ) -> None:
        """`outputs` holds the bytes of ids that the backend would get wrong."""
        added = backend.get_added_tokens_decoder()
        self._backend = backend
        self.added = AddedTokens(added)
        self._spell = byte_level_bytes if byte_level else _sentencepiece_bytes
        # An added token is matched against the text itself, so it is never in byte-level spelling.
        spell_added = str.encode if byte_level else _sentencepiece_bytes
        self._outputs = outputs | {
            token: b"" if entry.special else spell_added(entry.content)
            for token, entry in added.items()
        }
        self._missing_bytes = frozenset(
            byte
            for letter, byte in _BYTE_OF_LETTER.items()
            if byte_level and backend.token_to_id(letter) is None
        )

    def encode(self, text: str) -> list[int]:
        if AS_TEXT in text:
            return self.added.encode(text, self._encode_run)
        return self._encode(self._backend, text)

    def _encode_run(self, run: str, is_first: bool) -> list[int]:
        """A later run follows a token, as in the whole text, which decides its space prefix."""
        found = self._encode(self._without_added, run if is_first else _SEPARATOR + run)
        tokens = []
        for token in found[0 if is_first else 1 :]:
            entry = self.added.entries.get(token)
            if entry and _is_markup(entry):  # merges have made it
                model = self._backend.model
                tokens += [one.id for letter in self.name(token) for one in model.tokenize(letter)]
            else:
                tokens.append(token)
        return tokens

    @cached_property
    def _without_added(self) -> tokenizers.Tokenizer:
        """It shares the backend's model, and so takes no memory."""
        backend = tokenizers.Tokenizer(self._backend.model)
        backend.normalizer = self._backend.normalizer
        backend.pre_tokenizer = self._backend.pre_tokenizer
        backend.add_tokens([tokenizers.AddedToken(_SEPARATOR, normalized=False)])
        return backend

    def _encode(self, backend: tokenizers.Tokenizer, text: str) -> list[int]:
        # Some vocabularies, SmolLM's among them, lack a few bytes, and BPE passes over those.
        if self._missing_bytes and (lost := self._missing_bytes.intersection(text.encode())):
            self._missing_bytes -= lost  # each is named once, so that no client can fill the log
            names = ", ".join(f"0x{byte:02X}" for byte in sorted(lost))
            logger.warning("the model has no token for these bytes of the text: %s", names)
        try:
            # Unlike `encode`, the batch call releases the GIL and works out no offsets.
            return list(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"the model's tokenizer cannot encode the text: {error}") from error

    def token_bytes(self, token: int) -> bytes:
        if token in self._outputs:
            return self._outputs[token]
        return self._spell(self._backend.id_to_token(token) or "")

    def name(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""


class SentencePieceVocabulary:
    """A Vocabulary run by the `sentencepiece` library: tokenizer.model, and GGUF's `llama` kind.

    Merge lists derived from scores break ties differently from SentencePiece, so none is derived.
    """

    def __init__(
        self, model: ModelProto, added: Mapping[int, AddedToken], prefix_after_added: bool
    ) -> None:
        """`added` tokens are cut out of the text first; the model encodes the runs between them.

        Only the run that opens the text gets the model's space prefix, or with
        `prefix_after_added` every run does.
        """
        self._model = model
        self.added = AddedTokens(added)
        for token, entry in added.items():  # or the model would find them in a run that is text
            if token < len(model.pieces) and _is_markup(entry):
                piece = model.pieces[token]
                is_text = piece.type in (Piece.NORMAL, Piece.USER_DEFINED)
                if is_text and piece.piece == entry.content:
                    piece.type = Piece.CONTROL
        self._first_run = self._later_runs = _processor(model)
        if not prefix_after_added:
            unprefixed = ModelProto()
            unprefixed.CopyFrom(model)
            unprefixed.normalizer_spec.add_dummy_prefix = False
            self._later_runs = _processor(unprefixed)

    def encode(self, text: str) -> list[int]:
        return self.added.encode(text, self._encode_run)

    def _encode_run(self, run: str, is_first: bool) -> list[int]:
        return list((self._first_run if is_first else self._later_runs).encode(run))

    def token_bytes(self, token: int) -> bytes:
        if entry := self.added.entries.get(token):
            return b"" if entry.special else _sentencepiece_bytes(entry.content)
        if token >= len(self._model.pieces):
            return b""
        piece = self._model.pieces[token]
        silent = piece.type in (Piece.CONTROL, Piece.UNKNOWN, Piece.UNUSED)
        return b"" if silent else _sentencepiece_bytes(piece.piece)

    def name(self, token: int) -> str:
        if entry := self.added.entries.get(token):
            return str(entry.content)
        return self._model.pieces[token].piece if token < len(self._model.pieces) else ""


def _processor(model: ModelProto) -> SentencePieceProcessor:
    try:
        return SentencePieceProcessor(model_proto=model.SerializeToString())
    except (RuntimeError, ValueError, OSError) as error:
        raise InputError(f"its SentencePiece vocabulary is invalid: {error}") from error
