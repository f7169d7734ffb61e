"""The models that are whole in the hub's cache on this machine, whichever program put them there.

Nothing here makes a request.
"""

import difflib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hf

from pipeline.errors import EncoderModelError, InputError

from .blob import read_json
from .choose import DRAFTER, choose_entry, gguf_models, quant_label
from .gguf_model import PART, first_part
from .hub import HubRepo
from .hub_id import HubId
from .safetensors_model import find_entry, text_model
from .source import VOCABULARY_FILES


class Pulled(NamedTuple):
    """One model, and the files that are its own."""

    id: HubId
    files: Mapping[Path, Path]  # each one's place in the snapshot, and where its bytes lie
    bytes: int
    modified: float
    format: str

    @property
    def name(self) -> str:
        return str(self.id)


def pulled_models() -> list[Pulled]:
    """In the order of their names. Families that cannot run here are left out of safetensors."""
    found = []
    for repo, revision in _revisions():
        names = sorted(revision.refs) or [revision.commit_hash]
        named = "" if "main" in names else names[0]
        by_name = {
            file.file_path.relative_to(revision.snapshot_path).as_posix(): file
            for file in revision.files
        }
        at = HubId(repo.repo_id, revision=named)
        for id, own, format in (*_ggufs(at, by_name), *_safetensors(at, by_name)):
            files = [by_name[name] for name in own]
            places = {file.file_path: file.blob_path for file in files}
            size = sum(file.size_on_disk for file in files)
            modified = max(file.blob_last_modified for file in files)
            found.append(Pulled(id, places, size, modified, format))
    return sorted(found, key=lambda one: one.name.lower())


def find_pulled(name: str, among: Iterable[Pulled]) -> Pulled | None:
    """By its id, in either case. The organisation, or the quantisation, may be left out.

    Raises InputError if several models fit.
    """
    wanted = str(HubId.parse(name) or name).lower().removesuffix(":latest")
    models = list(among)
    for has_quant in True, False:
        fitting = []
        for one in models:
            full = (one.name if has_quant else str(one.id._replace(quant=""))).lower()
            fitting += [one] * (wanted in (full, full.partition("/")[2]))
        if len(fitting) > 1 and len({one.id._replace(quant="") for one in fitting}) == 1:
            fitting = _the_usual(fitting)
        if len(fitting) > 1:
            raise InputError(
                f"{name} may be {' or '.join(one.name for one in fitting)}. Say which."
            )
        if fitting:
            return fitting[0]
    return None


def closest(name: str, names: Iterable[str]) -> str | None:
    """The name that was most likely meant."""
    forms = {form.lower(): one for one in names for form in (one.partition("/")[2] or one, one)}
    return next(map(forms.get, difflib.get_close_matches(name[:200].lower(), forms, 1)), None)


def remove_pulled(model: Pulled) -> int:
    """Delete its files, but for bytes that another revision shares. Returns the bytes freed."""
    revisions = [one for repo, one in _revisions() if repo.repo_id == model.id.repo]
    others = [one for at in revisions for one in at.files if one.file_path not in model.files]
    shared, freed = {one.blob_path for one in others}, 0
    try:
        for place, blob in model.files.items():
            if blob not in shared and blob.exists():
                freed += blob.stat().st_size
                blob.unlink()
            place.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot remove {error.filename}: {error.strerror}.") from error
    return freed


def _revisions() -> list[tuple[hf.CachedRepoInfo, hf.CachedRevisionInfo]]:
    if not os.path.isdir(folder := hf.constants.HF_HUB_CACHE):
        return []
    try:
        repos = hf.scan_cache_dir(folder).repos
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return [(repo, one) for repo in repos if repo.repo_type == "model" for one in repo.revisions]


def _ggufs(at: HubId, files: Mapping[str, object]) -> Iterator[tuple[HubId, list[str], str]]:
    ggufs = [name for name in files if name.lower().endswith(".gguf")]
    source = HubRepo.cached(at._replace(folder="")) if ggufs else None
    for first in gguf_models(ggufs):
        own, split = [name for name in ggufs if first_part(name) == first], PART.fullmatch(first)
        if len(own) == (int(split["count"]) if split else 1) and not DRAFTER.search(first):
            quant = first
            with suppress(InputError):  # the label fits several of the repository's files
                if source and choose_entry(source, quant_label(first))[0] == first:
                    quant = quant_label(first)
            yield at._replace(quant=quant), own, "gguf"


def _safetensors(
    at: HubId, files: Mapping[str, hf.CachedFileInfo]
) -> Iterator[tuple[HubId, list[str], str]]:
    for config in (name for name in files if name.rpartition("/")[2] == "config.json"):
        prefix = config.removesuffix("config.json")
        inside = [name.removeprefix(prefix) for name in files if name.startswith(prefix)]
        inside = [name for name in inside if "/" not in name and not name.endswith(".gguf")]
        entry = find_entry(inside)
        if entry in inside and {*VOCABULARY_FILES} & {*inside}:
            with suppress(InputError, TypeError, AttributeError):
                with suppress(EncoderModelError):
                    text_model(read_json(files[config].file_path), at.repo)
                index = read_json(files[prefix + entry].file_path) if entry.endswith("json") else {}
                if set(index.get("weight_map", {}).values()) <= {*inside}:
                    own = [prefix + name for name in inside]
                    yield at._replace(folder=prefix.removesuffix("/")), own, "safetensors"


def _the_usual(models: list[Pulled]) -> list[Pulled]:
    """Of one repository's quantisations, the one that its id stands for with none named."""
    with suppress(InputError):
        if source := HubRepo.cached(models[0].id):
            entry = choose_entry(source, "")[0]
            return [one for one in models if one.id.quant in (entry, quant_label(entry))] or models
    return models
