"""Listing and pruning the cache, which is safe while workers use it."""

import os
from collections.abc import Collection
from dataclasses import dataclass

from pipeline.errors import InputError

from .folder import CacheFolder, Stored, Survey

_SHORTEST_PREFIX = 6


@dataclass(frozen=True)
class CachedModel:
    """One model's share of the cache. An entry that two models share counts for both."""

    name: str  # empty, as is the hash, for entries whose record is lost
    model_hash: str
    entries: int
    bytes: int
    unfinished_bytes: int
    in_use_bytes: int
    last_used: float  # seconds since 1970


@dataclass(frozen=True)
class CacheContents:
    """The cache as `pipeline-ctl cache` shows it."""

    folder: str
    bytes: int
    models: list[CachedModel]  # the most recently used first
    freed_bytes: int = 0
    spared_bytes: int = 0  # that pruning would have freed, were they not in use


def list_cache(cache_dir: str | None) -> CacheContents:
    folder = CacheFolder(cache_dir)
    if not os.path.exists(folder.path):
        return CacheContents(str(folder.path), 0, [])
    with folder.locked():
        return _contents(folder, folder.survey())


def prune_cache(
    cache_dir: str | None, limit: int | None = None, models: Collection[str] = ()
) -> CacheContents:
    """Remove entries of these models, or of all, the least recently used first, down to `limit`."""
    folder = CacheFolder(cache_dir)
    if not os.path.exists(folder.path):
        _of_models(Survey([], {}, {}), models)
        return CacheContents(str(folder.path), 0, [])
    with folder.locked():
        survey = folder.survey()
        excess = sum(file.size for file in survey.files) - (limit or 0)
        chosen, removed = _of_models(survey, models), []
        for file in chosen:
            if not file.in_use and (excess > 0 or not limit):
                removed.append(file)
                excess -= file.size
        folder.remove(removed, survey)
        spared = min(max(excess, 0), sum(file.size for file in chosen if file.in_use))
        return _contents(folder, folder.survey(), sum(file.size for file in removed), spared)


def _of_models(survey: Survey, wanted: Collection[str]) -> list[Stored]:
    """What only these models have."""
    if not wanted:
        return survey.files
    chosen = set()
    for word in wanted:
        found = {
            model_hash
            for model_hash, record in survey.models.items()
            if word == record.name
            or (len(word) >= _SHORTEST_PREFIX and model_hash.startswith(word))
        }
        if not found:
            raise InputError(
                f"The cache has no model {word!r}. Give a name or a hash that "
                "`pipeline-ctl cache` lists."
            )
        chosen |= found
    theirs = {digest for key in chosen for digest in survey.models[key].used}
    others = {digest for key in survey.models.keys() - chosen for digest in survey.models[key].used}
    return [file for file in survey.files if file.digest in theirs and file.digest not in others]


def _contents(
    folder: CacheFolder, survey: Survey, freed: int = 0, spared: int = 0
) -> CacheContents:
    models = [
        _model(record.name, model_hash, files)
        for model_hash, record in survey.models.items()
        if (files := [file for file in survey.files if file.digest in record.used])
    ]
    recorded = {digest for record in survey.models.values() for digest in record.used}
    if strays := [file for file in survey.files if file.digest not in recorded]:
        models.append(_model("", "", strays))
    models.sort(key=lambda model: -model.last_used)
    total = sum(file.size for file in survey.files)
    return CacheContents(str(folder.path), total, models, freed, spared)


def _model(name: str, model_hash: str, files: list[Stored]) -> CachedModel:
    return CachedModel(
        name,
        model_hash,
        entries=sum(not file.is_part for file in files),
        bytes=sum(file.size for file in files),
        unfinished_bytes=sum(file.size for file in files if file.is_part),
        in_use_bytes=sum(file.size for file in files if file.in_use),
        last_used=max(file.used for file in files),
    )
