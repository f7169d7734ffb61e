"""What a model folder says about its tokenizer, gathered from the files beside the vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from pipeline.errors import InputError
from pipeline.model.files.blob import read_json

FindFile = Callable[[str], Path | None]

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token")
_ADDED_FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")


@dataclass(frozen=True)
class FolderSettings:
    """A tokenizer's options, special tokens and templates, as its folder's files give them."""

    options: dict[str, Any]  # tokenizer_config.json, with gaps filled by special_tokens_map.json
    roles: dict[str, str]  # such as {"bos_token": "<s>"}
    special: frozenset[str]  # the roles' tokens and the additional special tokens
    added: dict[int, AddedToken]
    end_ids: frozenset[int]
    chat_templates: dict[str, object]

    def flag(self, name: str) -> bool | None:
        value = self.options.get(name)
        if not isinstance(value, bool | None):
            raise InputError(f"{name} in tokenizer_config.json must be true or false")
        return value


def read_settings(find: FindFile) -> FolderSettings:
    options = _read_json(find, "special_tokens_map.json") | _read_json(
        find, "tokenizer_config.json"
    )
    roles = {role: _content(options[role]) for role in _ROLES if options.get(role)}
    extra = options.get("additional_special_tokens") or options.get("extra_special_tokens") or []
    if not isinstance(extra, list | dict):
        raise InputError("the additional special tokens in tokenizer_config.json are not a list")
    extra_names = map(_content, extra.values() if isinstance(extra, dict) else extra)
    special = frozenset((*roles.values(), *extra_names))
    return FolderSettings(
        options,
        roles,
        special,
        _added_tokens(find, options, special),
        _end_ids(find, "generation_config.json") | _end_ids(find, "config.json"),
        _chat_templates(find, options.get("chat_template")),
    )


def read_file(path: Path) -> bytes:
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


def _end_ids(find: FindFile, filename: str) -> frozenset[int]:
    settings = _read_json(find, filename)
    value = settings.get("eos_token_id")
    if value is None and isinstance(text := settings.get("text_config"), dict):  # multimodal
        value = text.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in ids):
        raise InputError(f"eos_token_id in {filename} is {value!r}, not an id or a list of ids")
    return frozenset(token for token in ids if token >= 0)


def _chat_templates(find: FindFile, configured: object) -> dict[str, object]:
    if path := find("chat_template.jinja"):
        return {"default": read_file(path)}
    # A multimodal model may keep its template with its processor's files alone.
    configured = configured or _read_json(find, "chat_template.json").get("chat_template")
    if isinstance(configured, dict):
        return configured
    if isinstance(configured, list) and all(isinstance(entry, dict) for entry in configured):
        return {str(entry.get("name")): entry.get("template") for entry in configured}
    return {"default": configured} if configured else {}
