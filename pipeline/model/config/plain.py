"""A config as plain data, for a rank that has no model file to read it from."""

import math
import re
from dataclasses import fields, is_dataclass, replace
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from pipeline.errors import InputError, WireError
from pipeline.model.files.settings import MAX_LAYERS

from . import BlockConfig, ModelConfig, PartConfig
from .attention import AttentionConfig, LatentConfig
from .feed_forward import ExpertsConfig, MlpConfig
from .recurrent import MAX_SCAN_SIZE, MAX_TAPS, DeltaNetConfig, MambaConfig, RecurrentConfig

_MIXERS = AttentionConfig, LatentConfig, DeltaNetConfig, MambaConfig
_FEED_FORWARDS = MlpConfig, ExpertsConfig
_WORD = re.compile(r"[\w.-]{0,80}", re.ASCII)
_MAX_SIDE = 1 << 22  # of a layer's tensor. Readers make a list of rows that long
_hints = cache(get_type_hints)


def to_plain(config: ModelConfig) -> dict[str, Any]:
    """Layers that are alike share one entry of `blocks`."""
    kinds = {block: number for number, block in enumerate(dict.fromkeys(config.blocks))}
    return {
        "model": _plain(replace(config, blocks=())),
        "blocks": [[_plain(block.mixer), _plain(block.feed_forward)] for block in kinds],
        "layers": [kinds[block] for block in config.blocks],
    }


def from_plain(data: object) -> ModelConfig:
    """Raises WireError unless every field is there, of its type and within bounds."""
    match data:
        case {"model": model, "blocks": [*blocks], "layers": [*layers]} if 0 < len(blocks) <= len(
            layers
        ) <= MAX_LAYERS and all(type(kind) is int and 0 <= kind < len(blocks) for kind in layers):
            bare: ModelConfig = _record(model, (ModelConfig,))
            kinds = [_block(block, bare.hidden) for block in blocks]
            return replace(bare, blocks=tuple(kinds[kind] for kind in layers))
    raise _malformed("its list of layers")


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        values = {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
        return {"kind": type(value).__name__} | values
    return list(value) if isinstance(value, tuple) else value


def _block(data: object, hidden: int) -> BlockConfig:
    if not isinstance(data, list) or len(data) != 2:
        raise _malformed("a layer")
    block = BlockConfig(_record(data[0], _MIXERS), _record(data[1], _FEED_FORWARDS))
    if not _is_possible(block.mixer) or not all(
        0 < side <= _MAX_SIDE for shape in block.tensors(hidden).values() for side in shape
    ):
        raise _malformed("a layer's sizes")
    return block


def _is_possible(mixer: PartConfig) -> bool:
    match mixer:
        case AttentionConfig(heads=heads, kv_heads=shared, head_dim=dim):
            return shared > 0 and not heads % shared and not dim % 2
        case RecurrentConfig(heads=heads, key_heads=shared):
            fits = max(heads, mixer.key_dim, mixer.value_dim) <= MAX_SCAN_SIZE
            return shared > 0 and not heads % shared and fits and mixer.taps <= MAX_TAPS
    return True


def _record(data: object, kinds: tuple[type, ...]) -> Any:
    for kind in kinds:
        if isinstance(data, dict) and data.get("kind") == kind.__name__:
            names = [field.name for field in fields(kind)]
            if data.keys() != {"kind", *names}:
                raise _malformed(f"the fields of its {kind.__name__}")
            try:
                return kind(
                    **{name: _value(data[name], _hints(kind)[name], name) for name in names}
                )
            except (InputError, ValueError) as error:
                raise _malformed(f"its {kind.__name__} ({error})") from None
    raise _malformed("the kind of a part")


def _value(value: Any, hint: Any, name: str) -> Any:
    if isinstance(hint, UnionType):  # only ever `X | None`
        return None if value is None else _value(value, get_args(hint)[0], name)
    if isinstance(hint, type) and is_dataclass(hint):
        return _record(value, (hint,))
    if get_origin(hint) is tuple and type(value) is list and len(value) <= MAX_LAYERS:
        return tuple(_value(item, get_args(hint)[0], name) for item in value)
    if (
        (hint is bool and type(value) is bool)
        or (hint is int and type(value) is int and 0 <= value < 1 << 62)
        or (hint is float and type(value) in (int, float) and math.isfinite(value))
        or (hint is str and type(value) is str and _WORD.fullmatch(value))
    ):
        return value
    raise _malformed(name)


def _malformed(where: str) -> WireError:
    return WireError(
        f"the model's config is malformed in {where}. Run the same version on every rank."
    )
