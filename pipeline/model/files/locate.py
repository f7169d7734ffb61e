"""From what the user typed after `-m` to a model's weights."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pipeline.errors import InputError

from . import unfinished
from .blob import explain_os_errors, local_blob
from .gguf_model import PART, first_part, is_gguf, open_gguf, parse_gguf
from .safetensors_model import find_entry, is_safetensors, open_safetensors
from .source import Folder, HubUnreachable, Source
from .weights import Weights, some_of

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<quant>.+))?", re.ASCII)
_QUANT = re.compile(
    r"(?<![A-Z0-9])((UD-)?[IT]?Q[0-9](_[A-Z0-9]+)*|(BF|FP?)(16|32)|MXFP4(_MOE)?)(?![A-Z0-9])"
)
# What macOS leaves beside a file or in an archive, vision projectors and importance matrices.
_NO_MODEL = re.compile(r"(^|/)(\._|imatrix)[^/]*$|mmproj[^/]*$|\.imatrix\.gguf$", re.IGNORECASE)
# Layers that draft for another model, by the names under which llama.cpp looks for them.
_DRAFTER = re.compile(r"(^|/)(mtp|eagle3|dflash|dspark)(-[^/]*$|/)", re.IGNORECASE)
_ACCEPTED = "Give a GGUF file, a model folder, or a hub id such as ORG/NAME or ORG/NAME:Q4_0."


def locate(model: str) -> tuple[str, Weights]:
    """The model's short name, and its weights. A path that exists wins over a hub id."""
    if not model:
        raise InputError(f"No model was given. {_ACCEPTED}")
    path = Path(model)
    with suppress(RuntimeError):  # `~name` of no user
        path = path.expanduser()
    with explain_os_errors(path):
        is_folder, is_file = path.is_dir(), path.is_file()
    if is_folder:
        return path.resolve().name, _finished(_open_folder(Folder(path.absolute())))
    if is_file:
        return _stem(path.name), _finished(_open_file(path.absolute()))
    unfinished.refuse_absent(path)
    match = _HUB_ID.fullmatch(model)
    if not match or (not match["quant"] and model.endswith((".gguf", ".safetensors"))):
        raise InputError(f"There is no model file or folder at {model}. {_ACCEPTED}")
    return model, _open_hub(match["repo"], match["quant"])


def _finished(weights: Weights) -> Weights:
    shards = sorted(set(filter(None, weights.homes.values())))
    unfinished.refuse_in_progress(filter(None, map(weights.source.on_disk, shards)))
    return weights


def _stem(filename: str) -> str:
    match = PART.fullmatch(filename)
    return match["stem"] if match else filename.removesuffix(".gguf").removesuffix(".safetensors")


def _open_file(path: Path) -> Weights:
    blob = local_blob(path)
    if is_gguf(blob):
        # A link to one part leads to the others. The hub cache's links lead to unnamed blobs.
        if not PART.fullmatch(path.name) and PART.fullmatch(path.resolve().name):
            path = path.resolve()
        return open_gguf(Folder(path.parent), path.name)
    if is_safetensors(blob):
        entry = find_entry([path.name]) or path.name
        return open_safetensors(Folder(path.parent), entry)
    unfinished.refuse_stand_in(blob)
    raise InputError(f"{path} is neither GGUF nor safetensors. {_ACCEPTED}")


def _open_folder(folder: Folder) -> Weights:
    files = folder.files()
    entry = find_entry(files)
    if entry and "config.json" in files and any(name.endswith(".safetensors") for name in files):
        return open_safetensors(folder, entry)
    models = _gguf_models(name for name in files if name.lower().endswith(".gguf"))
    finished = (name for name in files if not name.endswith(unfinished.PARTIAL))
    models = models or _gguf_models(name for name in finished if _holds_gguf(folder.path / name))
    if len(models) > 1:
        models = [name for name in models if _may_be_a_model(folder.path / name)] or models
    if len(models) > 1:
        raise InputError(
            f"{folder.label} holds several GGUF models: {some_of(models, 8)}. Give one's path."
        )
    if models:
        return open_gguf(folder, models[0])
    if entry:
        return open_safetensors(folder, entry)  # names what is missing
    unfinished.refuse_unfinished_folder(folder.path)
    raise _no_model(folder)


def _holds_gguf(path: Path) -> bool:
    with suppress(InputError):
        return is_gguf(local_blob(path))
    return False


def _may_be_a_model(path: Path) -> bool:
    """False for a file that is no GGUF, or that says it is an adapter or some other side file."""
    with suppress(InputError):  # a damaged one may be the one that is meant
        blob = local_blob(path)
        if not is_gguf(blob):
            return False
        metadata = parse_gguf(blob).metadata
        is_side = metadata.get("general.architecture") in ("clip", "eagle3", "dflash")
        return metadata.get("general.type", "model") == "model" and not is_side
    return True


def _gguf_models(files: Iterable[str]) -> list[str]:
    """One name for each model. A drafter's name counts only where there is no other."""
    models = {first_part(name) for name in files if not _NO_MODEL.search(name)}
    models = {name for name in models if not _DRAFTER.search(name)} or models
    # Some repositories publish one model both whole and split.
    return sorted(n for n in models if not (PART.fullmatch(n) and f"{_stem(n)}.gguf" in models))


def _open_hub(repo: str, quant: str | None) -> Weights:
    from .hub import HubRepo  # only here, so that a local model never imports huggingface_hub

    source = HubRepo.cached(repo)
    entry = None
    if source:
        with suppress(InputError):  # it may be there by now, or have never been downloaded
            entry = _choose(source, quant)
    if source and not source.is_listed and entry != quant and _DRAFTER.search(entry or ""):
        entry = None  # it is only all that has been downloaded
    if not source or not entry:
        try:
            latest = HubRepo.latest(repo)
        except HubUnreachable:
            if source and source.is_listed:
                _choose(source, quant)  # the more useful of the two complaints
            raise
        source, entry = latest, _choose(latest, quant)
        latest.pin()  # only now, so that a mistyped quant does not outdate the cache
    if entry.lower().endswith(".gguf"):
        return open_gguf(source, entry)
    return open_safetensors(source, entry)


def _choose(source: Source, quant: str | None) -> str:
    files = source.files()
    if quant and quant in files and quant.lower().endswith(".gguf"):
        return quant
    models = _gguf_models(name for name in files if name.lower().endswith(".gguf"))
    if quant is None:
        entry = find_entry(files)
        if entry and ("config.json" in files or not models):
            return entry
        if len(models) == 1:
            return models[0]
        if not models:
            raise _no_model(source)
    if not models:
        raise InputError(f"{source.label} has no GGUF files. Leave out `:{quant}`.")
    labels = {name: _quant_label(name) for name in models}
    wanted = (quant or "").upper()
    chosen = [name for name in models if wanted in (labels[name].upper(), name.upper())]
    chosen = chosen or [name for name in models if labels[name] == f"UD-{wanted}"]
    if len(chosen) == 1:
        return chosen[0]
    problem = "holds several GGUF models" if chosen or not quant else f"has no {quant}"
    choices = ", ".join(chosen or sorted(set(labels.values())))
    raise InputError(f"{source.label} {problem}. Add one of these after a colon: {choices}.")


def _quant_label(filename: str) -> str:
    found = [match[0] for match in _QUANT.finditer(_stem(filename).upper())]
    return found[-1] if found else filename


def _no_model(source: Source) -> InputError:
    if any(name.endswith((".bin", ".pth", ".pt")) for name in source.files()):
        return InputError(
            f"{source.label} has only pickled PyTorch weights, which can run code and are never "
            "loaded. Convert them to safetensors or GGUF."
        )
    return InputError(f"{source.label} holds no safetensors or GGUF model. {_ACCEPTED}")
