"""Builds a tokenizer from a model folder's vocabulary file and its settings."""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
from tokenizers import AddedToken

from pipeline.errors import InputError
from pipeline.model.files.blob import read_json
from pipeline.model.files.source import VOCABULARY_FILES

from .built_in_templates import deepseek_template
from .chat_template import ChatTemplate
from .interface import Tokenizer, Vocabulary
from .split_rules import SPLIT_RULES
from .tekken import read_tekken
from .vocabulary import (
    END_OF_FILE,
    Piece,
    SentencePieceVocabulary,
    TokenizersVocabulary,
    byte_level_name,
    ends_of_turn,
    merges_by_rank,
)

FindFile = Callable[[str], Path | None]

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token")
_ADDED_FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")


class _FolderSettings:
    """A tokenizer's options, special tokens and templates, as its folder's files give them."""

    def __init__(self, find: FindFile) -> None:
        fallback = _read_json(find, "special_tokens_map.json")
        options = self._options = fallback | _read_json(find, "tokenizer_config.json")
        # Such as {"bos_token": "<s>"}.
        self.roles = {role: _content(options[role]) for role in _ROLES if options.get(role)}
        extra = options.get("additional_special_tokens") or options.get("extra_special_tokens")
        if extra and not isinstance(extra, list | dict):
            raise InputError(
                "the additional special tokens in tokenizer_config.json are not a list"
            )
        extra_names = map(_content, extra.values() if isinstance(extra, dict) else extra or ())
        self.class_name = options.get("tokenizer_class")
        self.special = frozenset((*self.roles.values(), *extra_names))
        self.added = _added_tokens(find, options, self.special)
        self.end_ids = _ids(find, "generation_config.json") | _ids(find, "config.json")
        self.suppressed = _ids(find, "generation_config.json", "suppress_tokens")
        self.model_type = _read_json(find, "config.json").get("model_type")
        self.chat_templates = _chat_templates(find, options.get("chat_template"))

    def flag(self, name: str) -> bool | None:
        value = self._options.get(name)
        if not isinstance(value, bool | None):
            raise InputError(f"{name} in tokenizer_config.json must be true or false")
        return value


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _read_json(find: FindFile, filename: str) -> dict[str, Any]:
    path = find(filename)
    return {} if path is None else read_json(path)


def _content(token: object) -> str:
    """A token is written as its text, or as an object that holds the text."""
    text = token.get("content") if isinstance(token, dict) else token
    if not isinstance(text, str):
        raise InputError(f"tokenizer_config.json holds {token!r} where a token belongs")
    return text


def _added_tokens(
    find: FindFile, options: dict[str, Any], special: frozenset[str]
) -> dict[int, AddedToken]:
    entries = options.get("added_tokens_decoder")
    try:
        if entries is None:  # the older layout
            listed = _read_json(find, "added_tokens.json")
            entries = {token: {"content": name} for name, token in listed.items()}
        added = {}
        for token, entry in entries.items():
            flags = {flag: entry[flag] for flag in _ADDED_FLAGS if flag in entry}
            if entry["content"] in special:
                flags["special"] = True
            added[int(token)] = AddedToken(entry["content"], **flags)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"its list of added tokens is malformed: {error}") from error
    return added


def _ids(find: FindFile, filename: str, key: str = "eos_token_id") -> frozenset[int]:
    settings = _read_json(find, filename)
    value = settings.get(key)
    if value is None and isinstance(text := settings.get("text_config"), dict):  # multimodal
        value = text.get(key)
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in ids):
        raise InputError(f"{key} in {filename} is {value!r}, not an id or a list of ids")
    return frozenset(token for token in ids if token >= 0)


def _chat_templates(find: FindFile, configured: object) -> dict[str, object]:
    if path := find("chat_template.jinja"):
        return {"default": _read_file(path)}
    # A multimodal model may keep its template with its processor's files alone.
    configured = configured or _read_json(find, "chat_template.json").get("chat_template")
    if isinstance(configured, dict):
        return configured
    if isinstance(configured, list) and all(isinstance(entry, dict) for entry in configured):
        return {str(entry.get("name")): entry.get("template") for entry in configured}
    return {"default": configured} if configured else {}


@dataclass(frozen=True)
class _VocabularyFile:
    """What the vocabulary's own file says. The folder's settings overrule all but the first two."""

    vocabulary: Vocabulary
    id_of: Callable[[str], int | None]
    roles: dict[str, str]
    prefix: tuple[int, ...]
    suffix: tuple[int, ...]
    template: str | None = None


def tokenizer_from_folder(find: FindFile, embeddings: int) -> Tokenizer:
    settings = _FolderSettings(find)
    if path := find("tokenizer.json"):
        file = _load_json(_read_file(path), settings)
    elif path := find("tekken.json"):
        file = _load_tekken(path)
    elif path := find("tokenizer.model"):
        file = _load_sentencepiece(_read_file(path), settings)
    elif path := find("tiktoken.model"):
        file = _load_tiktoken(_read_file(path), settings)
    else:
        raise InputError(f"it has neither {' nor '.join(VOCABULARY_FILES)}")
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

    ids = file.vocabulary.added.ids
    built_in = file.template or deepseek_template(settings.model_type, ids)
    templates = settings.chat_templates or ({"default": built_in} if built_in else {})
    template = ChatTemplate(templates, roles) if templates else None
    # The settings of a fine-tune often name only its base model's EOS.
    end_names = END_OF_FILE.union(filter(template.mentions, ends_of_turn(ids)) if template else ())
    ends = [ids[name] for name in end_names if ids.get(name, embeddings) < embeddings]
    return Tokenizer(
        file.vocabulary,
        embeddings,
        prefix=added("bos_token", file.prefix),
        suffix=added("eos_token", file.suffix),
        end_tokens=settings.end_ids.union(role_id("eos_token"), ends),
        chat_template=template,
        suppressed=settings.suppressed,
    )


def _load_json(data: bytes, settings: _FolderSettings) -> _VocabularyFile:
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
    _mend_tekken_rule(backend)
    vocabulary = TokenizersVocabulary(backend, _is_byte_level(backend), outputs={})

    # Whatever the post-processor's form, it shows here as tokens that belong to no sequence.
    one_token = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).encode("a")
    probe = backend.post_process(one_token)
    marked = list(zip(probe.ids, probe.special_tokens_mask, strict=True))
    prefix = tuple(token for token, _ in takewhile(lambda pair: pair[1], marked))
    suffix = tuple(probe.ids[len(prefix) + 1 :])
    roles = {"bos_token": backend.id_to_token(prefix[0]) or ""} if prefix else {}
    return _VocabularyFile(vocabulary, backend.token_to_id, roles, prefix, suffix)


def _add_configured_tokens(backend: tokenizers.Tokenizer, settings: _FolderSettings) -> None:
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


def _mend_tekken_rule(backend: tokenizers.Tokenizer) -> None:
    """transformers 4 gave Llama 3's splitting rule to Mistral's vocabularies, in error."""
    if backend.id_to_token(3) != "[INST]" or not backend.pre_tokenizer:
        return
    steps = json.loads(backend.pre_tokenizer.__getstate__()).get("pretokenizers") or [{}]
    if steps[0].get("pattern") == {"Regex": SPLIT_RULES["llama3"].patterns[0]}:
        backend.pre_tokenizer = SPLIT_RULES["tekken"].pre_tokenizer()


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


def _load_tekken(path: Path) -> _VocabularyFile:
    backend, template = read_tekken(read_json(path))
    vocabulary = TokenizersVocabulary(backend, byte_level=True, outputs={})
    roles, bos = {"bos_token": "<s>", "eos_token": "</s>"}, vocabulary.added.ids["<s>"]
    return _VocabularyFile(vocabulary, backend.token_to_id, roles, (bos,), (), template)


def _load_tiktoken(data: bytes, settings: _FolderSettings) -> _VocabularyFile:
    """Lines of a token in base64 and its id, which is also the rank of the merges that make it."""
    if settings.class_name != "TikTokenTokenizer":  # the splitting rule is in the class's code
        raise InputError(
            f"tiktoken.model is read only for Kimi, not for {settings.class_name!r:.80}"
        )
    try:
        lines = map(bytes.split, filter(bytes.strip, data.splitlines()))
        ids = {byte_level_name(base64.b64decode(a, validate=True)): int(b) for a, b in lines}
    except ValueError as error:
        raise InputError(f"tiktoken.model is not valid: {error}") from error
    first_added = min(settings.added, default=len(ids))
    if first_added != len(ids) or list(ids.values()) != list(range(len(ids))):
        raise InputError(
            "tiktoken.model is cut off, or its ids do not lead up to the added tokens'"
        )
    if (last := max(settings.added, default=0)) >= 2**32:
        raise InputError(f"the id of an added token is out of range: {last}")
    merges = merges_by_rank(list(ids))
    ids |= {entry.content: token for token, entry in settings.added.items()}  # these have gaps
    backend = SPLIT_RULES["kimi-k2"].tokenizer(ids, merges)
    _add_configured_tokens(backend, settings)
    vocabulary = TokenizersVocabulary(backend, byte_level=True, outputs={})
    return _VocabularyFile(vocabulary, backend.token_to_id, {}, (), ())


def _load_sentencepiece(data: bytes, settings: _FolderSettings) -> _VocabularyFile:
    try:
        model = ModelProto.FromString(data)
    except Exception as error:  # protobuf's DecodeError, or a UnicodeDecodeError
        raise InputError(f"tokenizer.model is not a SentencePiece model: {error}") from error
    # The file stores the normaliser last, so one that is cut off may parse but will lack it.
    if not model.pieces or not model.HasField("normalizer_spec"):
        raise InputError("tokenizer.model is empty or cut off")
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
