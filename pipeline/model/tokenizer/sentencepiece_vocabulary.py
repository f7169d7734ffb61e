"""A vocabulary run by the `sentencepiece` library: tokenizer.model, and GGUF's `llama` kind.

Merge lists derived from scores break ties differently from SentencePiece, so none is derived.
"""

import re
from collections.abc import Iterable, Mapping, Sequence

from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
from tokenizers import AddedToken

from pipeline.errors import InputError
from pipeline.model.tokenizer.spelling import sentencepiece_bytes

Piece = ModelProto.SentencePiece


class SentencePieceVocabulary:
    def __init__(
        self, model: ModelProto, added: Mapping[int, AddedToken], prefix_after_added: bool
    ) -> None:
        """`added` tokens are cut out of the text first; the model encodes the runs between them.

        Only the run that opens the text gets the model's space prefix, or with
        `prefix_after_added` every run does.
        """
        self._model = model
        self._added = added
        self._added_ids = {entry.content: token for token, entry in added.items() if entry.content}
        self._added_pattern = _any_of(self._added_ids)
        self._first_run = self._later_runs = _processor(model)
        if not prefix_after_added:
            unprefixed = ModelProto()
            unprefixed.CopyFrom(model)
            unprefixed.normalizer_spec.add_dummy_prefix = False
            self._later_runs = _processor(unprefixed)

    def encode(self, text: str) -> list[int]:
        parts = self._added_pattern.split(text)  # run, added token, run, ..., run
        between = [self._added_ids[name] for name in parts[1::2]]
        tokens: list[int] = []
        for index, run in enumerate(parts[::2]):
            if index > 0 and self._added[between[index - 1]].rstrip:
                run = run.lstrip()
            if index < len(between) and self._added[between[index]].lstrip:
                run = run.rstrip()
            tokens += (self._later_runs if index else self._first_run).encode(run)
            tokens += between[index : index + 1]
        return tokens

    def token_bytes(self, token: int) -> bytes:
        if entry := self._added.get(token):
            return b"" if entry.special else sentencepiece_bytes(entry.content)
        if token >= len(self._model.pieces):
            return b""
        piece = self._model.pieces[token]
        silent = piece.type in (Piece.CONTROL, Piece.UNKNOWN, Piece.UNUSED)
        return b"" if silent else sentencepiece_bytes(piece.piece)

    def added_id(self, name: str) -> int | None:
        return self._added_ids.get(name)

    def name(self, token: int) -> str:
        if entry := self._added.get(token):
            return str(entry.content)
        return self._model.pieces[token].piece if token < len(self._model.pieces) else ""


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    """The longest that matches. Grouped by first letter, since Gemma has thousands."""
    rests: dict[str, list[str]] = {}
    for name in sorted(names, key=len, reverse=True):
        rests.setdefault(name[0], []).append(re.escape(name[1:]))
    groups = [f"{re.escape(first)}(?:{'|'.join(rest)})" for first, rest in rests.items()]
    return re.compile(f"({'|'.join(groups) or '(?!)'})")


def parse_model(data: bytes) -> ModelProto:
    """The contents of a tokenizer.model file."""
    try:
        model = ModelProto.FromString(data)
    except Exception as error:  # protobuf's DecodeError, or a UnicodeDecodeError
        raise InputError(f"tokenizer.model is not a SentencePiece model: {error}") from error
    # The file stores the normaliser last, so one that is cut off may parse but will lack it.
    if not model.pieces or not model.HasField("normalizer_spec"):
        raise InputError("tokenizer.model is empty or cut off")
    return model


def build_model(
    names: Sequence[str],
    scores: Sequence[float],
    types: Sequence[int],
    unknown: int,
    space_prefix: bool,
    squeeze_spaces: bool,
) -> ModelProto:
    """A BPE model from GGUF's arrays, whose type numbers are SentencePiece's own."""
    model = ModelProto()
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = Piece.BYTE in types
    model.normalizer_spec.add_dummy_prefix = space_prefix
    model.normalizer_spec.remove_extra_whitespaces = squeeze_spaces
    seen = {""}
    for token, (name, score, kind) in enumerate(zip(names, scores, types, strict=True)):
        # The library insists on one unknown piece and on distinct names; GGUF files do not.
        if token == unknown:
            kind = Piece.UNKNOWN
        elif kind in (Piece.UNKNOWN, Piece.UNUSED):
            kind = Piece.CONTROL
        if name in seen or "\0" in name:
            name, kind = f"<unusable piece {token}>", Piece.CONTROL
        seen.add(name)
        model.pieces.add(piece=name, score=score, type=kind)
    return model


def _processor(model: ModelProto) -> SentencePieceProcessor:
    try:
        return SentencePieceProcessor(model_proto=model.SerializeToString())
    except (RuntimeError, ValueError, OSError) as error:
        raise InputError(f"its SentencePiece vocabulary is invalid: {error}") from error
