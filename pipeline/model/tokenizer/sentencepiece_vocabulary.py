"""A vocabulary run by the `sentencepiece` library: tokenizer.model, and GGUF's `llama` kind.

Merge lists derived from scores break ties differently from SentencePiece, so none is derived.
"""

from collections.abc import Mapping, Sequence

from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
from tokenizers import AddedToken

from pipeline.errors import InputError

from .added_tokens import AddedTokens, is_tag
from .spelling import sentencepiece_bytes

Piece = ModelProto.SentencePiece


class SentencePieceVocabulary:
    """A Vocabulary over a SentencePiece model."""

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
            if token < len(model.pieces) and (entry.special or is_tag(entry.content)):
                piece = model.pieces[token]
                if (
                    piece.type in (Piece.NORMAL, Piece.USER_DEFINED)
                    and piece.piece == entry.content
                ):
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
            return b"" if entry.special else sentencepiece_bytes(entry.content)
        if token >= len(self._model.pieces):
            return b""
        piece = self._model.pieces[token]
        silent = piece.type in (Piece.CONTROL, Piece.UNKNOWN, Piece.UNUSED)
        return b"" if silent else sentencepiece_bytes(piece.piece)

    def added_id(self, name: str) -> int | None:
        return self.added.ids.get(name)

    def name(self, token: int) -> str:
        if entry := self.added.entries.get(token):
            return str(entry.content)
        return self._model.pieces[token].piece if token < len(self._model.pieces) else ""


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
