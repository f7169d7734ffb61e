"""Finding a model's vision tower: in its safetensors, or in the mmproj file beside its GGUF."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from pipeline.errors import InputError
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.files.blob import read_json
from pipeline.model.files.choose import quant_label, stem
from pipeline.model.files.gguf_model import parse_gguf
from pipeline.model.files.rules import Rules, Way, stored
from pipeline.model.files.scheme import Scheme
from pipeline.model.files.settings import Settings
from pipeline.model.files.source import Folder, Source, holding
from pipeline.model.files.tensor import Tensor
from pipeline.model.files.weights import Recipe, Recipes, Weights, some_of

from .families import FAMILIES
from .family import CannotSee, Family, JsonFiles, Mmproj, section

_MMPROJ = re.compile(r"(.*/)?(?!\._)[^/]*mmproj[^/]*\.gguf", re.IGNORECASE)
_PRECISIONS = "F16", "BF16", "Q8_0", "F32"  # the most wanted first
_WRAPPERS = re.compile(r"^(model\.|language_model\.)*|(?<=vision_tower\.)vision_model\.")
_LAYER = re.compile(r"(?<=^v\.blk\.)[0-9]+")
# A pooling head, a constant that old files saved, an audio tower, and a row of the embedding.
_NOT_RUN = re.compile(r"\w+\.head\..*|.*\.inv_freq|(mm\.)?a\..*|v\.token_embd\.img_break")


class Found(NamedTuple):
    """A tower, and the ids of the text model that go with its rows."""

    family: Family
    weights: Weights
    row_id: int
    padding_id: int


def find_tower(checkpoint: Checkpoint, mmproj: str | None) -> Found:
    if checkpoint.format == "gguf":
        return _beside_gguf(checkpoint, mmproj)
    if mmproj:
        raise InputError(f"An mmproj file goes with a GGUF model, which {checkpoint.name} is not.")
    return _in_safetensors(checkpoint)


def _in_safetensors(checkpoint: Checkpoint) -> Found:
    weights = checkpoint.weights
    label, scheme = weights.source.label, weights.scheme
    model = Settings(_json(checkpoint, "config.json"), label)
    if not model.get("vision_config"):
        raise CannotSee(f"{checkpoint.name} is a text model, and takes no images.")
    kind = next((one for one in FAMILIES if model.get("model_type") in one.model_types), None)
    if kind is None:
        raise _unsupported(checkpoint, model.get("model_type"))
    names = {
        _WRAPPERS.sub("", scheme.plain_name(name)): name
        for name in scheme.weights_among(weights.homes)
    }
    names = {name: own for name, own in names.items() if name.partition(".")[0] in kind.modules}
    if not names:
        raise CannotSee(f"{checkpoint.name} was saved without its vision tower.")
    outer = Settings(_json(checkpoint, "processor_config.json"), f"The processor of {label}")
    inner = outer.get("image_processor") or _json(checkpoint, "preprocessor_config.json")
    if not isinstance(inner, dict):
        raise outer.invalid("image_processor", "an object")
    processor = Settings({**outer.values, **inner}, outer.label)
    vision = section(model, "vision_config")
    family = kind.from_json(JsonFiles(model, vision, processor, checkpoint.config.hidden))
    recipes = _recipes(family, family.json_rules(), names, label)
    return Found(
        family,
        replace(weights, recipes=recipes, output_may_be_a_copy=False),
        _token(checkpoint, model.get("image_token_id", model.get("image_token_index"))),
        _token(checkpoint, section(model, "text_config").get("pad_token_id")),
    )


def _token(checkpoint: Checkpoint, id: object) -> int:
    return id if type(id) is int and 0 <= id < checkpoint.config.vocabulary else 0


def _json(checkpoint: Checkpoint, filename: str) -> dict[str, Any]:
    path = checkpoint.side_file(filename)
    return read_json(path) if path else {}


def _beside_gguf(checkpoint: Checkpoint, mmproj: str | None) -> Found:
    source: Source
    if mmproj:
        path = Path(mmproj).expanduser().absolute()
        source, filename = Folder(path.parent), path.name
    else:
        source, filename = _choose(checkpoint)
    kind, file = _read(checkpoint, source, filename)
    family = kind.from_gguf(file)
    names = {name: name for name in file.shapes}
    weights = replace(
        checkpoint.weights,
        source=source,
        recipes=_recipes(family, family.gguf_rules(file), names, file.clip.label),
        homes=dict.fromkeys(names, filename),
        unseen_shards=(),
        scheme=Scheme(),
        output_may_be_a_copy=False,
    )
    vocabulary = Settings(checkpoint.gguf_metadata or {}, checkpoint.name, "tokenizer.ggml.")
    tokens = vocabulary.get("tokens")
    is_known = isinstance(tokens, list) and kind.row_token in tokens
    ids = is_known and tokens.index(kind.row_token), vocabulary.get("padding_token_id")
    return Found(family, weights, *(_token(checkpoint, id) for id in ids))


def _choose(checkpoint: Checkpoint) -> tuple[Source, str]:
    """Of the files that fit the model, those with its name, and of those the usual precision."""
    if not any(_architecture(checkpoint) in one.architectures for one in FAMILIES):
        raise CannotSee(f"Images are not supported for {_architecture(checkpoint)!r:.60} models.")
    source, fitting, refusal = holding(checkpoint.weights.source, _MMPROJ.fullmatch), [], None
    for name in filter(_MMPROJ.fullmatch, source.files()):
        try:
            _read(checkpoint, source, name)
            fitting.append(name)
        except InputError as error:  # it may be another model's
            refusal = refusal or error
    if not fitting:
        raise refusal or CannotSee(
            f"{checkpoint.name} takes no images: {source.label} has no mmproj file. If the model "
            "was published with one, put it there."
        )
    own = _title(min(filter(None, checkpoint.weights.homes.values())))
    fitting = [name for name in fitting if _title(name) == own] or fitting
    if len(set(map(_title, fitting))) > 1:
        raise CannotSee(
            f"{source.label} has several mmproj files that fit {checkpoint.name}: "
            f"{some_of(fitting, 6)}. Name one with --mmproj."
        )
    ranks = {label: at for at, label in enumerate(_PRECISIONS)}
    here = list(filter(source.on_disk, fitting))
    return source, min(here or fitting, key=lambda name: ranks.get(quant_label(name), len(ranks)))


def _title(filename: str) -> str:
    """A file's name without its quantisation, and without what marks it as an mmproj file."""
    name = stem(PurePosixPath(filename).name).upper().replace(quant_label(filename), "")
    return re.sub(r"MMPROJ|MODEL|[\W_]", "", name)


def _architecture(checkpoint: Checkpoint) -> str:
    return str((checkpoint.gguf_metadata or {}).get("general.architecture"))


def _read(checkpoint: Checkpoint, source: Source, filename: str) -> tuple[type[Family], Mmproj]:
    label, architecture = f"{source.label}/{filename}", _architecture(checkpoint)
    if (blob := source.peek(filename)) is None:
        raise InputError(f"There is no mmproj file at {label}.")
    header = parse_gguf(blob)
    clip, vision = (Settings(header.metadata, label, key) for key in ("clip.", "clip.vision."))
    if not clip.get("has_vision_encoder"):
        raise CannotSee(f"{label} holds no vision tower.")
    projector = vision.get("projector_type", clip.get("projector_type"))
    kind = next((one for one in FAMILIES if one.projector_type == projector), None)
    if kind is None:
        raise _unsupported(checkpoint, projector)
    out = checkpoint.config.hidden
    if architecture not in kind.architectures or vision.get("projection_dim") != out:
        raise CannotSee(
            f"{label} is for another model than {checkpoint.name}: it is a {projector} tower with "
            f"rows of {vision.get('projection_dim')!r:.20}, and that is {architecture} with {out}."
        )
    text = Settings(checkpoint.gguf_metadata or {}, checkpoint.name, f"{architecture}.")
    shapes = {name: info.shape for name, info in header.tensors.items()}
    return kind, Mmproj(clip, vision, shapes, text, out)


def _unsupported(checkpoint: Checkpoint, kind: object) -> CannotSee:
    return CannotSee(
        f"{checkpoint.name} has the unsupported vision tower {kind!r:.60}. Supported: "
        f"{', '.join(name for one in FAMILIES for name in one.model_types)}."
    )


def _recipes(family: Family, rules: Rules, names: Mapping[str, str], label: str) -> Recipes:
    """`names` has the tower's tensors: as the rules name them -> as they are stored."""
    recipes, lacking = {}, []
    for name, shape in (family.tensors() | family.vit.tensors()).items():
        ways = _ways(name, rules)
        if way := next((way for way in ways if all(one in names for one in way.sources)), None):
            sources = tuple(names[one] for one in way.sources)
            recipes[name] = Recipe(sources, partial(_made, family, name, way), shape, way.sources)
        else:
            lacking.append(ways[0].sources[0])
    if lacking:
        raise InputError(f"The vision tower of {label} lacks {some_of(lacking)}.")
    _refuse_unused(names, recipes, label)
    return recipes


def _ways(name: str, rules: Rules) -> list[Way]:
    """By the rule for its whole name, or else for its module, or else as it is named."""
    key, layer = _LAYER.sub("{}", name), _LAYER.search(name)
    module, dot, kind = key.rpartition(".")
    rule, ending = rules.get(key, stored(key)), ""
    if key not in rules and module in rules:
        rule, ending = rules[module], dot + kind
    return [
        Way(tuple(one.format(layer and layer[0]) + ending for one in way.sources), way.make)
        for way in rule.ways
    ]


def _made(family: Family, name: str, way: Way, *pieces: Tensor) -> Tensor:
    return family.vit.padded(name, family.adjusted(name, way.make(*pieces)))


def _refuse_unused(names: Collection[str], recipes: Recipes, label: str) -> None:
    used = {name for recipe in recipes.values() for name in recipe.way}
    if extra := [name for name in names if name not in used and not _NOT_RUN.fullmatch(name)]:
        raise InputError(
            f"The vision tower of {label} has tensors that are not supported: {some_of(extra)}."
        )
