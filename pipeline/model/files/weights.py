"""What both formats reduce to: a config, a recipe for each tensor, and the shards."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pipeline.errors import InputError
from pipeline.model.config import OUTPUT, BlockConfig, ModelConfig, Shape

from .blob import Blob, TensorInfo
from .reader import Reader
from .rules import Rules, Way, stored
from .scheme import Scheme
from .source import Source
from .tensor import Tensor

# Checkpoints that switch on attention's biases do not all store all four. An absent one is zero.
_MAY_BE_ABSENT = tuple(f".attn_{name}.bias" for name in ("q", "k", "v", "output"))


class Recipe(NamedTuple):
    """How one of the config's tensors is made from this model's stored tensors."""

    sources: tuple[str, ...]  # stored names
    make: Callable[..., Tensor] = lambda tensor: tensor
    shape: Shape | None = None  # None where the config does not give one
    way: tuple[str, ...] = ()  # the sources as its rule names them; empty if it has no rule


Recipes = dict[str, Recipe]  # by the config's name for each tensor


@dataclass(frozen=True)
class Weights:
    """An opened model's config, its tensors' recipes, and the shard that holds each tensor."""

    format: str  # "gguf" or "safetensors"
    source: Source
    reader: Reader[Any]
    config: ModelConfig
    recipes: Mapping[str, Recipe]  # every tensor of the model, by the config's name for it
    homes: Mapping[str, str | None]  # stored name -> shard; None for one of `unseen_shards`
    parse: Callable[[Blob], Mapping[str, TensorInfo]]  # a shard's tensors, by stored name
    gguf_metadata: Mapping[str, Any] | None = None
    unseen_shards: tuple[str, ...] = ()  # parts of a split GGUF whose headers are out of reach
    scheme: Scheme = field(default_factory=Scheme)
    output_may_be_a_copy: bool = False  # the config ties it to the embedding, yet both are stored


def plan(
    reader: Reader[Any], config: ModelConfig, find: Callable[[str], str | None]
) -> tuple[Recipes, Recipes]:
    """The recipes whose sources `find` can name, and the likeliest one for each other tensor."""
    recipes, missing = {}, {}
    for name, shape, ways in all_ways(reader, config):
        for way in ways:
            if len(found := tuple(filter(None, map(find, way.sources)))) == len(way.sources):
                recipes[name] = Recipe(found, way.make, shape, way.sources)
                break
        else:
            if not name.endswith(_MAY_BE_ABSENT):
                way = max(ways, key=lambda way: any(map(find, way.sources)))
                lacking = tuple(source for source in way.sources if not find(source))
                present = tuple(filter(None, map(find, way.sources)))
                missing[name] = Recipe(lacking + present, way.make, shape, way.sources)
    return recipes, missing


def all_ways(reader: Reader[Any], config: ModelConfig) -> Iterator[tuple[str, Shape, list[Way]]]:
    """Each tensor's name and shape, and the ways in which a file may hold it."""
    tables = {name: shape for block in config.blocks for name, shape in block.tables().items()}
    for name, shape in config.end_tensors().items():
        yield name, shape, _ways(name, "", reader.ends, reader.usual_ends)
    rules: dict[BlockConfig, tuple[Rules, Rules]] = {}
    for layer, block in enumerate(config.blocks):
        shapes, prefix = block.tensors(config.hidden), reader.layer_prefix.format(layer)
        if block not in rules:
            own = reader.layer(block.mixer, block.feed_forward)
            ending = reader.ending(block.ending) if block.ending else {}
            rules[block] = {**own, **ending}, reader.usual_rules(shapes)
        for name, shape in shapes.items():
            yield f"blk.{layer}.{name}", shape, _ways(name, prefix, *rules[block])
        for name in filter(rules[block][0].__contains__, list(tables)):  # stored within this layer
            yield name, tables.pop(name), _ways(name, prefix, *rules[block])
    for name, shape in tables.items():
        yield name, shape, _ways(name, "", reader.ends)


def _ways(name: str, prefix: str, *tables: Rules) -> list[Way]:
    module, dot, kind = name.rpartition(".")
    choices = [(rules, *pair) for rules in tables for pair in ((name, ""), (module, dot + kind))]
    rule, ending = next(
        ((rules[key], ending) for rules, key, ending in choices if key in rules), (stored(name), "")
    )

    def whole(source: str) -> str:
        return (source[1:] if source.startswith("/") else prefix + source) + ending

    return [Way(tuple(map(whole, way.sources)), way.make) for way in rule.ways]


def check_tensor_set(
    names: Sequence[str], recipes: Recipes, missing: Recipes, reader: Reader[Any], label: str
) -> None:
    """An unused tensor stands for a computation that would be left out, so it is refused."""
    used = {name for recipe in (*recipes.values(), *missing.values()) for name in recipe.sources}
    if extra := [n for n in names if n not in used and not re.fullmatch(reader.skipped, n)]:
        raise InputError(
            f"{label} has tensors that are not supported in its architecture: {some_of(extra)}. "
            "It would give wrong text; choose another model."
        )
    if missing:
        lacking = list(dict.fromkeys(recipe.sources[0] for recipe in missing.values()))
        hint = " and does not tie it to the embedding" if list(missing) == [OUTPUT] else ""
        raise InputError(
            f"{label} lacks {some_of(lacking)}{hint}. It is not a complete language model."
        )


def some_of(names: Sequence[str], most: int = 3) -> str:
    shown = ", ".join(name[:120] for name in names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
