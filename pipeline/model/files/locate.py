"""From what the user typed after `-m` to a model's weights."""

import logging
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pipeline.errors import InputError

from . import unfinished
from .blob import explain_os_errors, local_blob
from .choose import ACCEPTED, DRAFTER, choose_entry, gguf_models, no_model, quant_label, stem
from .gguf_model import PART, is_gguf, open_gguf, parse_gguf
from .hub_id import HubId
from .safetensors_model import find_entry, is_safetensors, open_safetensors
from .source import Folder, HubUnreachable, Source
from .weights import Weights, some_of

log = logging.getLogger(__name__)


class ModelFiles(NamedTuple):
    """Where a model lies, before anything is known of its architecture."""

    source: Source
    entry: str  # a GGUF, or the file that names the safetensors
    is_gguf: bool

    def open(self) -> Weights:
        return (open_gguf if self.is_gguf else open_safetensors)(self.source, self.entry)


def locate(model: str) -> tuple[str, Weights]:
    """The model's short name, and its weights."""
    name, files = find_files(model)
    return name, _finished(files.open()) if isinstance(files.source, Folder) else files.open()


def find_files(model: str) -> tuple[str, ModelFiles]:
    """The model's short name, and its files. A path that exists wins over a hub id."""
    if not model:
        raise InputError(f"No model was given. {ACCEPTED}")
    path = Path(model)
    with suppress(RuntimeError):  # `~name` of no user
        path = path.expanduser()
    with explain_os_errors(path):
        is_folder, is_file = path.is_dir(), path.is_file()
    if is_folder:
        return path.resolve().name, _in_folder(Folder(path.absolute()))
    if is_file:
        return stem(path.name), _in_file(path.absolute())
    unfinished.refuse_absent(path)
    is_path = path.parent != Path() and path.parent.is_dir() and len(path.parts) > 2
    if not is_path and (id := HubId.parse(model) or _by_short_name(model)):
        return str(id), _on_hub(id)
    raise InputError(f"There is no model file or folder at {model}. {ACCEPTED}")


def _by_short_name(name: str) -> HubId | None:
    if name.endswith((".gguf", ".safetensors")) or name.startswith((".", "/", "~")):
        return None
    from .pulled import closest, find_pulled, pulled_models  # late, as in `_on_hub`

    if found := find_pulled(name, models := pulled_models()):
        return found.id
    if close := closest(name, (one.name for one in models)):
        raise InputError(f"There is no model {name}. Try {close}, which has been pulled.")
    return None


def _finished(weights: Weights) -> Weights:
    shards = sorted(set(filter(None, weights.homes.values())))
    unfinished.refuse_in_progress(filter(None, map(weights.source.on_disk, shards)))
    return weights


def _in_file(path: Path) -> ModelFiles:
    blob = local_blob(path)
    if is_gguf(blob):
        # A link to one part leads to the others. The hub cache's links lead to unnamed blobs.
        if not PART.fullmatch(path.name) and PART.fullmatch(path.resolve().name):
            path = path.resolve()
        return ModelFiles(Folder(path.parent), path.name, True)
    if is_safetensors(blob):
        entry = find_entry([path.name]) or path.name
        return ModelFiles(Folder(path.parent), entry, False)
    unfinished.refuse_stand_in(blob)
    raise InputError(f"{path} is neither GGUF nor safetensors. {ACCEPTED}")


def _in_folder(folder: Folder) -> ModelFiles:
    files = folder.files()
    entry = find_entry(files)
    if entry and "config.json" in files and any(name.endswith(".safetensors") for name in files):
        return ModelFiles(folder, entry, False)
    models = gguf_models(name for name in files if name.lower().endswith(".gguf"))
    finished = (name for name in files if not name.endswith(unfinished.PARTIAL))
    models = models or gguf_models(name for name in finished if _holds_gguf(folder.path / name))
    if len(models) > 1:
        models = [name for name in models if _may_be_a_model(folder.path / name)] or models
    if len(models) > 1:
        raise InputError(
            f"{folder.label} holds several GGUF models: {some_of(models, 8)}. Give one's path."
        )
    if models:
        return ModelFiles(folder, models[0], True)
    if entry:
        return ModelFiles(folder, entry, False)  # opening it names what is missing
    unfinished.refuse_unfinished_folder(folder.path)
    raise no_model(folder)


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


def _on_hub(id: HubId) -> ModelFiles:
    from .hub import HubRepo  # only here, so that a local model never imports huggingface_hub

    source = HubRepo.cached(id)
    entry = ""
    if source:
        with suppress(InputError):  # it may be there by now, or have never been downloaded
            entry = choose_entry(source, id.quant)[0]
    if source and not source.is_listed and entry != id.quant and DRAFTER.search(entry):
        entry = ""  # it is only all that has been downloaded
    if not source or not entry:
        try:
            latest = HubRepo.latest(id)
        except HubUnreachable:
            if source and source.is_listed:
                choose_entry(source, id.quant)  # the more useful of the two complaints
            raise
        choose_entry(source := latest, id.quant)
        latest.pin()  # only now, so that a mistyped quant does not outdate the cache
    return files_in_hub(source, id)


def files_in_hub(source: Source, id: HubId) -> ModelFiles:
    entry, others = choose_entry(source, id.quant)
    if others:
        _say_choice(str(id), quant_label(entry), ", ".join(others))
    return ModelFiles(source, entry, entry.lower().endswith(".gguf"))


@cache  # a model is opened several times
def _say_choice(model: str, quant: str, others: str) -> None:
    log.info("using %s:%s. It also has %s", model, quant, others)
