"""A config as plain data, for a rank that has no model file to read it from."""

import math
import re
from dataclasses import fields, is_dataclass, replace
from typing import Annotated, Any

import msgspec

from pipeline.errors import WireError
from pipeline.model.files.settings import MAX_LAYERS

from . import BlockConfig, ModelConfig, PartConfig
from .attention import AttentionConfig, LatentConfig
from .feed_forward import ExpertsConfig, MlpConfig
from .recurrent import MAX_SCAN_SIZE, MAX_TAPS, DeltaNetConfig, MambaConfig, RecurrentConfig

_MIXERS = AttentionConfig, LatentConfig, DeltaNetConfig, MambaConfig
_FEED_FORWARDS = MlpConfig, ExpertsConfig
_WORD = re.compile(r"[\w.-]{0,80}", re.ASCII)
_MAX_SIDE = 1 << 22  # of a layer's tensor. Readers make a list of rows that long
_PER_LAYER = msgspec.Meta(min_length=1, max_length=MAX_LAYERS)


class _Plain(msgspec.Struct):
    """What `to_plain` gives."""

    model: dict[str, Any]
    blocks: Annotated[list[tuple[dict[str, Any], dict[str, Any]]], _PER_LAYER]
    layers: Annotated[list[int], _PER_LAYER]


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
    try:
        plain = msgspec.convert(data, _Plain)
        if not 0 <= min(plain.layers) <= max(plain.layers) < len(plain.blocks):
            raise _malformed("its list of layers")
        bare: ModelConfig = _record(plain.model | {"blocks": []}, (ModelConfig,))
        kinds = [_block(*parts, bare.hidden) for parts in plain.blocks]
    except (msgspec.ValidationError, RecursionError) as error:
        raise _malformed(f"a field ({error!s:.200})") from None
    return replace(bare, blocks=tuple(kinds[kind] for kind in plain.layers))


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        values = {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
        return {"kind": type(value).__name__} | values
    return list(value) if isinstance(value, tuple) else value


def _block(mixer: dict[str, Any], feed_forward: dict[str, Any], hidden: int) -> BlockConfig:
    block = BlockConfig(_record(mixer, _MIXERS), _record(feed_forward, _FEED_FORWARDS))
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


def _record(data: dict[str, Any], kinds: tuple[type, ...]) -> Any:
    kind = next((kind for kind in kinds if kind.__name__ == data.get("kind")), None)
    if kind is None:
        raise _malformed("the kind of a part")
    _check_bounds(data, kind.__name__)
    record: Any = msgspec.convert(data, kind)
    if _plain(record) != data:  # so no default stands in for a field, and none is unknown
        raise _malformed(f"the fields of its {kind.__name__}")
    return record


def _check_bounds(value: object, name: str) -> None:
    """The bounds that hold for every field of a config, whose classes state only types."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_bounds(item, f"{key!r:.80}")
    elif (
        (isinstance(value, int) and not 0 <= value < 1 << 62)
        or (isinstance(value, float) and not math.isfinite(value))
        or (isinstance(value, str) and not _WORD.fullmatch(value))
    ):
        raise _malformed(name)


def _malformed(where: str) -> WireError:
    return WireError(
        f"the model's config is malformed in {where}. Run the same version on every rank."
    )
