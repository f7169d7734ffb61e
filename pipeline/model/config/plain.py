"""A config as plain data, for a rank that has no model file to read it from."""

import importlib
import math
import pkgutil
import re
from collections.abc import Iterator
from dataclasses import is_dataclass, replace
from functools import cache
from typing import Annotated, Any

import msgspec

from pipeline.errors import WireError
from pipeline.model import config as package
from pipeline.model.files.settings import MAX_LAYERS

from . import Absent, BlockConfig, MixerConfig, ModelConfig, PartConfig, stated_fields

_WORD = re.compile(r"[\w.-]{0,80}", re.ASCII)
_MAX_SIDE = 1 << 22  # of a layer's tensor. Readers make a list of rows that long
_PER_LAYER = msgspec.Meta(min_length=1, max_length=MAX_LAYERS)
_Parts = Annotated[list[dict[str, Any]], msgspec.Meta(min_length=2, max_length=3)]


class _Plain(msgspec.Struct):
    """What `to_plain` gives."""

    model: dict[str, Any]
    blocks: Annotated[list[_Parts], _PER_LAYER]
    layers: Annotated[list[int], _PER_LAYER]


def to_plain(config: ModelConfig) -> dict[str, Any]:
    """Layers that are alike share one entry of `blocks`."""
    kinds = {block: number for number, block in enumerate(dict.fromkeys(config.blocks))}
    return {
        "model": _plain(replace(config, blocks=())),
        "blocks": [list(map(_plain, block.parts)) for block in kinds],
        "layers": [kinds[block] for block in config.blocks],
    }


def from_plain(data: object) -> ModelConfig:
    """Raises WireError unless every field is there, of its type and within bounds."""
    try:
        plain = msgspec.convert(data, _Plain)
        if not 0 <= min(plain.layers) <= max(plain.layers) < len(plain.blocks):
            raise _malformed("its list of layers")
        bare: ModelConfig = _record(plain.model | {"blocks": []}, [ModelConfig])
        kinds = [_block(parts, bare.hidden) for parts in plain.blocks]
    except (msgspec.ValidationError, RecursionError) as error:
        raise _malformed(f"a field ({error!s:.200})") from None
    blocks = tuple(kinds[kind] for kind in plain.layers)
    if any((block.mixer.source or 0) >= max(layer, 1) for layer, block in enumerate(blocks)):
        raise _malformed("the layer that another shares with")
    for block in blocks:
        if getattr(block.feed_forward, "by_token", 0) not in (0, bare.vocabulary):
            raise _malformed("its table of experts")
        streams = block.ending.streams if block.ending else 1
        if streams != bare.streams or block.mixer.streams not in (1, streams):
            raise _malformed("its residual streams")
    return replace(bare, blocks=blocks)


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        values = {name: _plain(one) for name, one in stated_fields(value).items()}
        return {"kind": type(value).__name__} | values
    return list(value) if isinstance(value, tuple) else value


def _block(parts: list[dict[str, Any]], hidden: int) -> BlockConfig:
    mixers, others = _kinds()
    mixer = _record(parts[0], mixers)
    feed_forward, ending, *_ = *(_record(part, others) for part in parts[1:]), None
    block = BlockConfig(mixer, feed_forward, ending=ending)
    if not all(part.is_possible for part in block.parts) or not all(
        0 < side <= _MAX_SIDE for shape in block.tensors(hidden).values() for side in shape
    ):
        raise _malformed("a layer's sizes")
    return block


@cache
def _kinds() -> tuple[list[type], list[type]]:
    """The classes of mixers, and of the other parts. Each is found by being in this package."""

    def descendants(base: type) -> Iterator[type]:
        kinds: list[type] = base.__subclasses__()
        for kind in kinds:
            if is_dataclass(kind) and not vars(kind).get("is_base"):
                yield kind
            yield from descendants(kind)

    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    mixers = list(descendants(MixerConfig))
    return mixers, [Absent, *(kind for kind in descendants(PartConfig) if kind not in mixers)]


def _record(data: dict[str, Any], kinds: list[Any]) -> Any:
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
