"""Builds a tokenizer from a model folder's tokenizer.json, or else its tokenizer.model."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import tokenizers
from tokenizers import AddedToken

from pipeline.errors import InputError

from .chat_template import ChatTemplate
from .end_tokens import END_OF_FILE, END_OF_TURN
from .folder_settings import (
    FindFile,
    FolderSettings,
    read_file,
    read_settings,
)
from .interface import Tokenizer, Vocabulary
from .sentencepiece_vocabulary import (
    Piece,
    SentencePieceVocabulary,
    parse_model,
)
from .tokenizers_vocabulary import TokenizersVocabulary


@dataclass(frozen=True)
class _VocabularyFile:
    """What the vocabulary's own file says. The folder's settings overrule all but the first two."""

    vocabulary: Vocabulary
    id_of: Callable[[str], int | None]
    roles: dict[str, str]
    prefix: tuple[int, ...]
    suffix: tuple[int, ...]


def tokenizer_from_folder(find: FindFile, embeddings: int) -> Tokenizer:
    settings = read_settings(find)
    if path := find("tokenizer.json"):
        file = _load_json(read_file(path), settings)
    elif path := find("tokenizer.model"):
        file = _load_sentencepiece(read_file(path), settings)
    else:
        raise InputError("it has neither tokenizer.json nor tokenizer.model")
    roles = file.roles | settings.roles

    def role_id(role: str) -> tuple[int, ...]:
        token = file.id_of(roles[role]) if role in roles else None
        return () if token is None else (token,)

    def added(role: str, usual: tuple[int, ...]) -> tuple[int, ...]:
        wanted = settings.flag(f"add_{role}")
        if not wanted:
            return usual if wanted is None else ()
        if tokens := usual or role_id(role):
            return tokens
        raise InputError(f"tokenizer_config.json sets add_{role}, but names no known {role}")

    templates = settings.chat_templates
    template = ChatTemplate(templates, roles) if templates else None
    # The settings of a fine-tune often name only its base model's EOS.
    source = template.source() if template else ""
    end_names = END_OF_FILE.union(name for name in END_OF_TURN if name in source)
    ids = file.vocabulary.added.ids
    ends = [ids[name] for name in end_names if ids.get(name, embeddings) < embeddings]
    return Tokenizer(
        file.vocabulary,
        embeddings,
        prefix=added("bos_token", file.prefix),
        suffix=added("eos_token", file.suffix),
        end_tokens=settings.end_ids.union(role_id("eos_token"), ends),
        chat_template=template,
    )


def _load_json(data: bytes, settings: FolderSettings) -> _VocabularyFile:
    try:
        backend = tokenizers.Tokenizer.from_str(data.decode(json.detect_encoding(data)))
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # some bad merges make the library panic, which is no Exception
        raise InputError(f"tokenizer.json is not valid: {error}") from error
    # Settings left over from training would cut a prompt short or pad it.
    backend.no_truncation()
    backend.no_padding()
    _add_configured_tokens(backend, settings)
    vocabulary = TokenizersVocabulary(backend, _is_byte_level(backend), outputs={})

    # Whatever the post-processor's form, it shows here as tokens that belong to no sequence.
    probe = backend.post_process(_one_token_encoding())
    marked = list(zip(probe.ids, probe.special_tokens_mask, strict=True))
    prefix = tuple(token for token, _ in takewhile(lambda pair: pair[1], marked))
    suffix = tuple(probe.ids[len(prefix) + 1 :])
    roles = {"bos_token": backend.id_to_token(prefix[0]) or ""} if prefix else {}
    return _VocabularyFile(vocabulary, backend.token_to_id, roles, prefix, suffix)


def _one_token_encoding() -> tokenizers.Encoding:
    return tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).encode("a")


def _add_configured_tokens(backend: tokenizers.Tokenizer, settings: FolderSettings) -> None:
    """Some folders list an added token, or mark one as special, only in their settings."""
    present = {entry.content: entry for entry in backend.get_added_tokens_decoder().values()}
    for token, entry in sorted(settings.added.items()):
        if entry.content not in present:
            backend.add_tokens([entry])
            present[entry.content] = entry
            if (given := backend.token_to_id(entry.content)) != token:
                raise InputError(
                    f"its settings give {entry.content!r} the id {token}, "
                    f"but in tokenizer.json it would be {given}"
                )
    for name in settings.special:
        entry = present.get(name) or AddedToken(name, normalized=False)
        if not entry.special and backend.token_to_id(name) is not None:
            backend.add_special_tokens([entry])


def _is_byte_level(backend: tokenizers.Tokenizer) -> bool:
    """Tells the two spellings of bytes apart by the decoder, and refuses any other."""
    part = backend.decoder or backend.pre_tokenizer
    state: dict[str, Any] = json.loads(part.__getstate__()) if part else {"type": "none"}
    steps = {step["type"] for step in state.get("decoders", state.get("pretokenizers", [state]))}
    if "ByteLevel" in steps:
        return True
    if steps & {"Metaspace", "Replace", "ByteFallback"}:
        return False
    raise InputError(
        f"the decoder in tokenizer.json ({', '.join(sorted(steps))}) is not supported; "
        "byte-level and SentencePiece decoders are"
    )


def _load_sentencepiece(data: bytes, settings: FolderSettings) -> _VocabularyFile:
    model = parse_model(data)
    if (space_prefix := settings.flag("add_prefix_space")) is not None:
        model.normalizer_spec.add_dummy_prefix = space_prefix
    added = {
        token: AddedToken(piece.piece, special=True)
        for token, piece in enumerate(model.pieces)
        if piece.type in (Piece.CONTROL, Piece.UNKNOWN) or piece.piece in settings.special
    } | settings.added
    vocabulary = SentencePieceVocabulary(model, added, bool(settings.flag("legacy")))

    ids = {entry.content: token for token, entry in added.items()}
    spec = model.trainer_spec
    usual = {"bos_token": spec.bos_piece, "eos_token": spec.eos_piece, "unk_token": spec.unk_piece}
    roles = {role: name for role, name in usual.items() if name in ids}
    bos = ids.get((roles | settings.roles).get("bos_token", ""))
    return _VocabularyFile(vocabulary, ids.get, roles, () if bos is None else (bos,), ())
