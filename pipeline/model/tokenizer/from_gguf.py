"""Builds a tokenizer from the `tokenizer.*` keys of a GGUF file."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
from tokenizers import AddedToken

from pipeline.errors import InputError

from .built_in_templates import deepseek_template, tekken_template
from .chat_template import ChatTemplate
from .interface import Tokenizer, Vocabulary
from .split_rules import SplitRule, split_rule
from .vocabulary import (
    END_OF_FILE,
    Piece,
    SentencePieceVocabulary,
    TokenizersVocabulary,
    byte_level_bytes,
    ends_of_turn,
    is_tag,
    looks_like_control,
)

T = TypeVar("T")
Metadata = Mapping[str, Any]

_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Phi-3's template puts a newline after each of these, which its own tokenizer swallows.
_PHI3_STRIPS = re.compile(r"</s>|<\|(?!endoftext)\w+\|>")
_PADDING = re.compile(r"\[PAD\d+\]")
_TEMPLATE_KEY = "tokenizer.chat_template"
# What llama.cpp's converter writes in place of a template.
_TEKKEN_NAMES = {"mistral-v3-tekken": 3, "mistral-v7-tekken": 7}
_TEMPLATE_TOKENS = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
}


def tokenizer_from_gguf(metadata: Metadata, embeddings: int) -> Tokenizer:
    kind = _value(metadata, "model", "")
    if kind not in ("gpt2", "llama", "gemma4"):
        raise InputError(
            f"its kind '{kind}' (tokenizer.ggml.model) is not supported; "
            "'gpt2' (byte-level BPE), 'llama' (SentencePiece) and 'gemma4' are"
            if kind
            else "the file holds none (tokenizer.ggml.model is missing)"
        )
    names = _array(metadata, "tokens", str)
    ids = _named_ids(metadata, len(names))
    types = _token_types(metadata, names, ids)

    vocabulary: Vocabulary
    adds_bos = True
    if kind == "gpt2":
        rule = split_rule(_value(metadata, "pre", ""))
        rule = replace(rule, nfc=_value(metadata, "normalizer.nfc", rule.nfc))
        vocabulary, adds_bos = _byte_level(metadata, names, types, rule), rule.adds_bos
    elif kind == "gemma4":
        vocabulary = _gemma4(metadata, names, types)
        # The first of these files deny that the model needs its BOS.
        metadata = {**metadata, "tokenizer.ggml.add_bos_token": True}
    else:
        vocabulary = _sentencepiece(metadata, names, types, ids.get("unknown"))

    # GGUF has room for one EOS id, where a model's generation_config.json may have listed several.
    end_names = _end_names(names)
    ends = {ids[role] for role in _END_ROLES if role in ids} | {
        token
        for token, name in enumerate(names)
        if name in end_names and types[token] == Piece.CONTROL
    }
    texts = {name: names[ids[role]] for name, role in _TEMPLATE_TOKENS.items() if role in ids}
    suppresses = "tokenizer.ggml.suppress_tokens" in metadata
    return Tokenizer(
        vocabulary,
        embeddings,
        prefix=_added_id(metadata, ids, "bos", adds_bos),
        suffix=_added_id(metadata, ids, "eos", False),
        end_tokens=frozenset(ends),
        chat_template=_chat_template(metadata, texts, vocabulary.added.ids),
        suppressed=frozenset(_array(metadata, "suppress_tokens", int) if suppresses else ()),
    )


def _ids_and_merges(
    metadata: Metadata, names: list[str]
) -> tuple[dict[str, int], list[tuple[str, str]]]:
    merges = [merge.partition(" ")[::2] for merge in _array(metadata, "merges", str)]
    ids = {name: token for token, name in enumerate(names)}
    for left, right in merges:  # the library panics on some of these
        if left not in ids or right not in ids or left + right not in ids:
            raise InputError(f"tokenizer.ggml.merges does not fit its tokens: {left!r} + {right!r}")
    return ids, merges


def _gemma4(metadata: Metadata, names: list[str], types: list[int]) -> Vocabulary:
    """BPE with merges over the whole text, in SentencePiece's spelling."""
    model = tokenizers.models.BPE(*_ids_and_merges(metadata, names), byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    # The converter types the marks of thoughts and calls as text, for llama.cpp's own parser.
    backend.add_special_tokens(list(_added_tokens(names, types).values()))
    unused = {token: b"" for token, kind in enumerate(types) if kind == Piece.UNUSED}
    return TokenizersVocabulary(backend, byte_level=False, outputs=unused)


def _byte_level(
    metadata: Metadata, names: list[str], types: list[int], rule: SplitRule
) -> Vocabulary:
    ids, merges = _ids_and_merges(metadata, names)
    backend = rule.tokenizer(ids, merges)
    backend.add_tokens(list(_added_tokens(names, types).values()))
    # The backend holds one id for a name, and has no notion of an unused token.
    outputs = {
        token: byte_level_bytes(name) if kind == Piece.NORMAL else b""
        for token, (name, kind) in enumerate(zip(names, types, strict=True))
        if ids[name] != token or kind == Piece.UNUSED
    }
    return TokenizersVocabulary(backend, byte_level=True, outputs=outputs)


def _sentencepiece(
    metadata: Metadata, names: list[str], types: list[int], unknown: int | None
) -> Vocabulary:
    """A BPE model from GGUF's arrays, whose type numbers are SentencePiece's own."""
    if unknown is None:
        unknown = types.index(Piece.UNKNOWN) if Piece.UNKNOWN in types else 0
    model, scores = ModelProto(), _array(metadata, "scores", float, len(names))
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = Piece.BYTE in types
    normalizer = model.normalizer_spec
    normalizer.add_dummy_prefix = _value(metadata, "add_space_prefix", True)
    normalizer.remove_extra_whitespaces = _value(metadata, "remove_extra_whitespaces", False)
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
    added = _added_tokens(names, types)
    if metadata.get("general.architecture") == "phi3":
        added |= {
            token: AddedToken(entry.content, special=entry.special, normalized=False, rstrip=True)
            for token, entry in added.items()
            if _PHI3_STRIPS.fullmatch(entry.content)
        }
    # The file does not say whether text after a special token gets the prefix. Llama 2 and
    # Mistral were trained on turns encoded one by one, each with its own.
    return SentencePieceVocabulary(model, added, prefix_after_added=True)


def _end_names(names: list[str]) -> set[str]:
    return ends_of_turn(names) | END_OF_FILE


def _added_tokens(names: list[str], types: list[int]) -> dict[int, AddedToken]:
    """The tokens that are matched in the text as a whole, before any splitting."""
    return {
        token: AddedToken(names[token], special=kind != Piece.USER_DEFINED, normalized=False)
        for token, kind in enumerate(types)
        if kind in (Piece.CONTROL, Piece.UNKNOWN, Piece.USER_DEFINED)
    }


def _token_types(metadata: Metadata, names: list[str], ids: dict[str, int]) -> list[int]:
    types = list(_array(metadata, "token_type", int, len(names)))
    if strange := set(types) - set(Piece.Type.values()):
        raise InputError(f"tokenizer.ggml.token_type holds the unknown type {min(strange)}")
    # Older converters marked padding as user-defined, and some control tokens as that or as normal.
    end_names = _end_names(names)
    named = {ids[role] for role in ("bos", *_END_ROLES) if role in ids and is_tag(names[ids[role]])}
    for token, (name, kind) in enumerate(zip(names, types, strict=True)):
        if kind == Piece.USER_DEFINED:
            if name in end_names:
                types[token] = Piece.CONTROL
            elif _PADDING.fullmatch(name):
                types[token] = Piece.UNUSED
        elif kind == Piece.NORMAL and name.endswith((">", "]")):
            ends = name in end_names and name != "</s>"  # which Qwen has as a word
            if ends or token in named or looks_like_control(name):
                types[token] = Piece.CONTROL
    return types


def _named_ids(metadata: Metadata, size: int) -> dict[str, int]:
    ids = {}
    for role in ("bos", *_END_ROLES, "unknown", "padding"):
        token = _value(metadata, f"{role}_token_id", -1)
        if token in (-1, 2**32 - 1):  # "none", signed or unsigned
            continue
        if not 0 <= token < size:
            raise InputError(f"tokenizer.ggml.{role}_token_id is {token}, of only {size} tokens")
        ids[role] = token
    return ids


def _added_id(metadata: Metadata, ids: dict[str, int], role: str, usual: bool) -> tuple[int, ...]:
    if not _value(metadata, f"add_{role}_token", usual):
        return ()
    if role not in ids:
        raise InputError(f"it adds a {role.upper()}, but tokenizer.ggml.{role}_token_id is missing")
    return (ids[role],)


def _chat_template(
    metadata: Metadata, special_tokens: dict[str, str], added: Collection[str]
) -> ChatTemplate | None:
    sources = {
        key.removeprefix(_TEMPLATE_KEY).removeprefix(".") or "default": metadata[key]
        for key in metadata
        if (key == _TEMPLATE_KEY or key.startswith(f"{_TEMPLATE_KEY}.")) and metadata[key]
    }
    if version := _TEKKEN_NAMES.get(str(sources.get("default"))):
        sources["default"] = tekken_template(version, added)
    elif not sources and (own := deepseek_template(metadata.get("general.architecture"), added)):
        sources["default"] = own
    return ChatTemplate(sources, special_tokens) if sources else None


def _value(metadata: Metadata, key: str, default: T) -> T:
    value = metadata.get(f"tokenizer.ggml.{key}", default)
    if not isinstance(value, type(default)):
        raise InputError(f"tokenizer.ggml.{key} must be of type {type(default).__name__}")
    return value


def _array(metadata: Metadata, key: str, item: type[T], length: int | None = None) -> list[T]:
    values = metadata.get(f"tokenizer.ggml.{key}")
    if not isinstance(values, list) or not set(map(type, values)) <= {item}:
        raise InputError(f"tokenizer.ggml.{key} is missing, or not an array of {item.__name__}")
    if length is not None and len(values) != length:
        raise InputError(f"tokenizer.ggml.{key} has {len(values)} entries for {length} tokens")
    return values
