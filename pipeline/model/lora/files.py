"""The two formats of an adapter: PEFT's folder, and the GGUF that llama.cpp makes of one."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

from pipeline.errors import InputError
from pipeline.model.files.blob import (
    FileVersion,
    TensorInfo,
    explain_os_errors,
    local_blob,
    read_json,
)
from pipeline.model.files.choose import choose_entry
from pipeline.model.files.digests import wait_until_changes_show
from pipeline.model.files.gguf_model import is_gguf, parse_gguf
from pipeline.model.files.hub_id import HubId
from pipeline.model.files.safetensors_model import parse_safetensors
from pipeline.model.files.settings import Settings
from pipeline.model.files.source import Folder, Source, missing_file
from pipeline.model.files.tensor import Tensor, in_file
from pipeline.model.files.weights import some_of

MERGE_IT = "Merge it into its base model, and run that."
_ACCEPTED = "Give a PEFT folder, its safetensors file or its hub id, or a GGUF adapter."
_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_IN_PEFT = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_IN_GGUF = re.compile(r"(.+)\.weight\.lora_([ab])")
_TEXT_MODEL = re.compile(
    r"^(model\.)?(language_model|text_model|backbone)\.(model\.)?|^(?=layers\.)"
)
# Text passes through none of these, so what an adapter does to them changes none of its logits.
_OTHER_MODALITY = re.compile(
    r"(base_model\.model\.)?(model\.)?(audio_tower|embed_audio|(?P<images>visual|vision_tower"
    r"|vision_model|multi_modal_projector|connector|embed_vision))\."
)
_VARIANTS = {
    "use_dora": "DoRA",
    "modules_to_save": "modules that were trained whole",
    "trainable_token_indices": "trained rows of the embedding",
    "lora_bias": "biases",
    "alora_invocation_tokens": "activated LoRA",
    "invocation_string": "activated LoRA",
    "layer_replication": "repeated layers",
    "target_parameters": "adapters on experts or other bare parameters",
}
# Settings of this form switch on further variants, apart from these, which only steer training.
_SWITCH = re.compile(r"use_.*|.*_config")
_HARMLESS = "use_rslora", "eva_config", "runtime_config", "megatron_config", "velora_config"
# The other ways to begin training, such as PiSSA, change the base's own weights.
_PLAIN_STARTS = True, False, "gaussian", "orthogonal", "eva"
_MOST_REPEATS = 5  # in a pattern, so that matching it takes no time


class Module(NamedTuple):
    """What an adapter adds to one stored matrix: `scale * b @ a`."""

    a: Tensor
    b: Tensor
    scale: float


class AdapterFile(NamedTuple):
    """An adapter, whose modules go by the names that their matrices have in its format."""

    label: str
    architecture: str | None  # a GGUF's, and None for PEFT
    modules: dict[str, Module]
    changes_tower: bool = False


def read_adapter(name: str) -> AdapterFile:
    """A path that exists wins over a hub id."""
    path = Path(name)
    with suppress(RuntimeError):  # `~name` of no user
        path = path.expanduser()
    with explain_os_errors(path):
        is_folder, is_file = path.is_dir(), path.is_file()
    if is_file:
        return _read(Folder(path.absolute().parent), path.name)
    if is_folder:
        return _read(folder := Folder(path.absolute()), _entry(folder, ""))
    if not (id := HubId.parse(name)):
        raise InputError(f"there is no file or folder at {name}. {_ACCEPTED}")

    from pipeline.model.files.hub import HubRepo  # a local adapter never imports huggingface_hub

    if cached := HubRepo.cached(id):
        with suppress(InputError):  # it may never have been downloaded
            if cached.on_disk(entry := _entry(cached, id.quant)):
                return _read(cached, entry)
    entry = _entry(latest := HubRepo.latest(id), id.quant)
    latest.pin()
    return _read(latest, entry)


def _entry(source: Source, quant: str) -> str:
    files = source.files()
    if _WEIGHTS in files and not quant:
        return _WEIGHTS
    if any(name.lower().endswith(".gguf") for name in files):
        return choose_entry(source, quant)[0]
    if "adapter_model.bin" in files:
        raise InputError(
            f"{source.label} has only a pickled adapter, which can run code and is never loaded. "
            "Save it as safetensors."
        )
    raise InputError(f"{source.label} holds no adapter. {_ACCEPTED}")


def _read(source: Source, filename: str) -> AdapterFile:
    if not (path := source.fetch(filename)):
        raise missing_file(source, filename, "the adapter")
    version, label = FileVersion(path), f"{source.label}/{filename}"
    wait_until_changes_show(version.status)
    blob = local_blob(path, version)

    def tensors(infos: Mapping[str, TensorInfo]) -> dict[str, Tensor]:
        return {name: in_file(name[:200], path, info, version) for name, info in infos.items()}

    if is_gguf(blob):
        file = parse_gguf(blob)
        return _from_gguf(Settings(file.metadata, label), tensors(file.tensors))
    if not filename.endswith(".safetensors"):
        blob.refuse_lfs_pointer()
        raise InputError(f"{label} is neither GGUF nor safetensors. {_ACCEPTED}")
    if not (config := source.fetch(_CONFIG)):
        raise missing_file(source, _CONFIG, "the adapter's scale")
    return _from_peft(Settings(read_json(config), source.label), tensors(parse_safetensors(blob)))


def _from_gguf(keys: Settings, tensors: dict[str, Tensor]) -> AdapterFile:
    if (keys.get("general.type"), keys.get("adapter.type")) != ("adapter", "lora"):
        raise InputError(f"{keys.label} is a GGUF file, but not a LoRA adapter.")
    if keys.get("adapter.alora.invocation_tokens"):
        raise keys.unsupported("activated LoRA", "Choose another adapter.")
    alpha = keys.number("adapter.lora.alpha") if keys.get("adapter.lora.alpha") else None
    modules = {
        f"{name}.weight": Module(a, b, alpha / b.shape[-1] if alpha else 1.0)
        for name, (a, b) in _pairs(keys, tensors, _IN_GGUF).items()
    }
    return AdapterFile(keys.label, str(keys.get("general.architecture")), modules)


def _from_peft(keys: Settings, tensors: dict[str, Tensor]) -> AdapterFile:
    _refuse_variants(keys)
    alphas = Settings(keys.get("alpha_pattern", {}), keys.label)
    if not isinstance(alphas.values, dict):
        raise keys.invalid("alpha_pattern", "a table")
    patterns = {key: _compiled(key, keys) for key in alphas.values}
    text = {name: tensor for name, tensor in tensors.items() if not _OTHER_MODALITY.match(name)}
    modules = {}
    for name, (a, b) in _pairs(keys, text, _IN_PEFT).items():
        own = next((key for key, pattern in patterns.items() if pattern.fullmatch(name)), None)
        alpha = keys.number("lora_alpha", 8) if own is None else alphas.number(own)
        rank = b.shape[-1]  # so `rank_pattern` has nothing to add
        scale = alpha / (math.sqrt(rank) if keys.get("use_rslora") else rank)
        if (plain := _TEXT_MODEL.sub("model.", name) + ".weight") in modules:
            raise InputError(f"{keys.label} adapts {plain[:200]} twice.")
        modules[plain] = Module(a, b, scale)
    return AdapterFile(keys.label, None, modules, any(starmap(_changes_tower, tensors.items())))


def _changes_tower(name: str, tensor: Tensor) -> bool:
    """Training on text alone leaves the tower's B factors at zero."""
    if not (match := _OTHER_MODALITY.match(name)) or not match["images"] or ".lora_A." in name:
        return False
    tensor.require_weights()
    return bool(tensor.floats().any())


def _refuse_variants(keys: Settings) -> None:
    def refuse(what: str, key: str) -> InputError:
        return keys.unsupported(f"{what} ({key:.60} = {keys.get(key)!r:.60})", MERGE_IT)

    if keys.get("peft_type") != "LORA":
        raise refuse("another method than LoRA", "peft_type")
    if keys.get("init_lora_weights", True) not in _PLAIN_STARTS:
        raise refuse("a start that may have changed the base's weights", "init_lora_weights")
    for key in filter(keys.get, keys.values):
        if key in _VARIANTS or (_SWITCH.fullmatch(key) and key not in _HARMLESS):
            raise refuse(_VARIANTS.get(key, "a variant of LoRA"), key)


def _compiled(pattern: str, keys: Settings) -> re.Pattern[str]:
    """As in PEFT, a pattern matches the end of a module's name, from any dot on."""
    if sum(map(pattern.count, "*+?{(")) <= _MOST_REPEATS and not re.search(r"\)[*+{]", pattern):
        with suppress(re.error, OverflowError):
            return re.compile(rf"(.*\.)?({pattern})")
    raise InputError(f"{keys.label}: {pattern!r:.80} in alpha_pattern is not a simple pattern.")


def _pairs(
    keys: Settings, tensors: dict[str, Tensor], form: re.Pattern[str]
) -> dict[str, tuple[Tensor, Tensor]]:
    """Each module's A and B."""
    halves: dict[str, dict[str, Tensor]] = {}
    if others := [name for name in tensors if len(name) > 200 or not form.fullmatch(name)]:
        raise InputError(
            f"{keys.label} has tensors that are not the two factors of a layer's matrix: "
            f"{some_of(others)}. {MERGE_IT}"
        )
    for match in filter(None, map(form.fullmatch, tensors)):
        tensors[match[0]].require_weights()
        halves.setdefault(match[1], {})[match[2].lower()] = tensors[match[0]]
    if not halves:
        raise InputError(f"{keys.label} adapts nothing that text passes through.")
    for name, found in halves.items():
        a, b = (found[half].shape if half in found else () for half in "ab")
        if not 2 <= len(a) == len(b) or a[-2] != b[-1] or 0 in a + b:
            raise InputError(
                f"{keys.label} is damaged: the factors of {name} have the shapes {list(a)} and "
                f"{list(b)}. Download it again."
            )
    return {name: (found["a"], found["b"]) for name, found in halves.items()}
