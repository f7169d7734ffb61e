"""Reads Mistral's tekken.json: special tokens, then tokens by rank, and a splitting rule."""

import base64
from typing import Any, NamedTuple

import tokenizers

from pipeline.errors import InputError

from .built_in_templates import TEKKEN_VERSIONS, tekken_template
from .split_rules import SplitRule
from .vocabulary import byte_level_name, merges_by_rank

_MOST_SPECIAL = 1 << 16
# Files up to v7 need not list theirs.
_FIRST_SPECIAL = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


class Tekken(NamedTuple):
    """What a tekken.json describes."""

    backend: tokenizers.Tokenizer
    template: str  # of its version's prompts


def read_tekken(file: dict[str, Any]) -> Tekken:
    try:
        return _read(file)
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"tekken.json lacks the key {error}") from error
    except Exception as error:  # a value of the wrong type, or a pattern that the library refuses
        raise InputError(f"tekken.json is not valid: {error}") from error


def _read(file: dict[str, Any]) -> Tekken:
    config = file["config"]
    if not (version := TEKKEN_VERSIONS.get(config["version"])):
        raise InputError(
            f"tekken.json has the version {config['version']!r:.40}, whose prompts are unknown; "
            f"these are known: {', '.join(TEKKEN_VERSIONS)}"
        )
    special = _special_names(file, version)
    # The file ranks more tokens than the model has.
    count = config["default_vocab_size"] - len(special)
    ranked = file["vocab"][:count]
    if count < 256 or len(ranked) < count or not _is_in_order(ranked):
        raise InputError(
            "the tokens in tekken.json are too few, or not in the order of their ranks"
        )
    names = [byte_level_name(base64.b64decode(one["token_bytes"], validate=True)) for one in ranked]
    ids = {name: token for token, name in enumerate([*special, *names])}
    if len(ids) < len(special) + count:
        raise InputError("tekken.json lists a token twice")
    rule = SplitRule((config["pattern"],), whole_words=True)
    backend = rule.tokenizer(ids, merges_by_rank(names))
    backend.add_special_tokens(special)

    setting = (file.get("model_settings_builder") or {}).get("reasoning_effort") or {}
    efforts = [str(effort) for effort in setting.get("values", ())]
    return Tekken(backend, tekken_template(version, special, efforts, setting.get("default") or ""))


def _special_names(file: dict[str, Any], version: int) -> list[str]:
    listed = file["special_tokens"] if version > 7 else file.get("special_tokens")
    names = list(_FIRST_SPECIAL) if listed is None else [one["token_str"] for one in listed]
    count = file["config"]["default_num_special_tokens"]
    if not len(names) <= count <= _MOST_SPECIAL:
        raise InputError(
            f"tekken.json has room for {count} special tokens, not {len(names)} to {_MOST_SPECIAL}"
        )
    if not _is_in_order(listed or []) or not {"<s>", "</s>"} <= set(names):
        raise InputError("the special tokens in tekken.json are out of order, or lack <s> or </s>")
    return names + [f"<SPECIAL_{token}>" for token in range(len(names), count)]


def _is_in_order(entries: list[dict[str, Any]]) -> bool:
    return all(entry["rank"] == rank for rank, entry in enumerate(entries))
