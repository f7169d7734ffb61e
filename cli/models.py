"""pipeline-ctl pull, list and rm: the models on this machine's disk, and on its workers'."""

import json
import logging
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from pipeline import ContextParams, InputError
from pipeline.cluster.protocol import CachedModels, CacheRequest, ControlTag
from pipeline.cluster.weights.cache import list_cache, prune_cache
from pipeline.errors import EncoderModelError
from pipeline.model.files.copies import KeptCopy, kept_copies
from pipeline.model.files.hub_id import HubId
from pipeline.model.files.pulled import Pulled, closest, find_pulled, pulled_models, remove_pulled
from pipeline.options import shown_size

from .remote import addresses_of, ask_all
from .running import running
from .tables import aligned

log = logging.getLogger("pipeline")

_COPY, _LAYERS = "quantised copy", "layers from a head"


class Row(NamedTuple):
    """Something that takes room on a machine's disk."""

    name: str
    kind: str
    bytes: int
    modified: float
    machine: str


def pull_model(params: ContextParams) -> None:
    from pipeline.engine.speculative.drafters import find_draft_layer
    from pipeline.model.checkpoint import open_checkpoint
    from pipeline.model.lora.fit import with_lora
    from pipeline.model.pull import pull

    known = None if HubId.parse(params.model) else find_pulled(params.model, pulled_models())
    pull(model := known.name if known else params.model)
    try:
        checkpoint = with_lora(open_checkpoint(model, params.cache_dir), params.lora)
    except EncoderModelError:
        print(f"{model} is here. It is an encoder, which runs on the head.")
        return
    checkpoint.keep_copies(checkpoint.all_tensors(), params.quant)
    with suppress(InputError):  # a head says so when it goes without
        if layer := find_draft_layer(params, checkpoint):
            layer.fetch(layer.weights.recipes)
    shards = {path for name in checkpoint.all_tensors() for path in checkpoint.files(name)}
    size = sum(path.stat().st_size for path in shards)
    print(f"{checkpoint.name} is here, with {shown_size(size)} of weights.")
    if params.discover or params.named_workers:
        from pipeline.cluster.head.prefetch import send_ahead

        for line in send_ahead(replace(params, model=model), checkpoint):
            print(line)


def print_list(params: ContextParams, as_json: bool) -> int:
    own = params.machine_name
    rows = [Row(one.name, one.format, one.bytes, one.modified, own) for one in pulled_models()]
    rows += [Row(c.name, _COPY, c.bytes, c.modified, own) for c in kept_copies(params.cache_dir)]
    cached = list_cache(params.cache_dir).models
    rows += [Row(one.name, _LAYERS, one.bytes, one.last_used, own) for one in cached]
    answers, has_failed = _ask_workers(params, addresses_of(params), ())
    for worker, answer in answers.items():
        rows += [Row(name, _LAYERS, size, used, worker) for name, size, used in answer.models]
    if as_json:
        print(json.dumps({"models": [row._asdict() for row in rows]}))
    elif not rows:
        print("No models. pipeline-ctl pull ORG/NAME downloads one.")
    else:
        table = [("NAME", "KIND", "SIZE", "MODIFIED", "MACHINE")]
        for name, kind, size, modified, machine in sorted(rows, key=lambda row: row.name.lower()):
            when = datetime.fromtimestamp(min(modified, 1e10)).astimezone()
            table.append((name or "(unknown)", kind, shown_size(size), f"{when:%F %R}", machine))
        print("\n".join(aligned(table)))
    return int(has_failed)


def remove_models(params: ContextParams, names: Sequence[str]) -> int:
    """Every name is checked before anything is removed. A user's own files are never touched."""
    pulled, copies, addresses = pulled_models(), kept_copies(params.cache_dir), addresses_of(params)
    cached = {one.name for one in list_cache(params.cache_dir).models}
    answers, has_failed = _ask_workers(params, addresses, ())
    remote = {model[0] for answer in answers.values() for model in answer.models}
    derived = cached | remote | {one.name for one in copies}
    chosen = [_to_remove(name, pulled, derived) for name in names]
    for pid, status in running().items():
        if status.role != "worker" and status.state != "idle":
            for _, spellings in chosen:
                if status.model in spellings:
                    raise InputError(f"process {pid} is using {status.model}. End it first.")
    for model, spellings in chosen:
        label, freed = model.name if model else min(spellings), 0
        freed += remove_pulled(model) if model else 0
        freed += sum(_remove_copy(one) for one in copies if one.name in spellings)
        if own := cached & spellings:
            contents = prune_cache(params.cache_dir, None, own)
            freed += contents.freed_bytes
            has_failed |= _warn_of_spared(params.machine_name, contents.spared_bytes)
        print(f"Removed {label} from {params.machine_name}, which freed {shown_size(freed)}.")
        answers, is_incomplete = _ask_workers(
            params, addresses * bool(remote & spellings), spellings
        )
        for worker, answer in answers.items():
            if answer.freed_bytes:
                print(f"Removed it from {worker}, which freed {shown_size(answer.freed_bytes)}.")
            is_incomplete |= _warn_of_spared(worker, answer.spared_bytes)
        has_failed |= is_incomplete
    return int(has_failed)


def _to_remove(
    name: str, pulled: list[Pulled], derived: Collection[str]
) -> tuple[Pulled | None, set[str]]:
    """The pulled model, if it is one, and the names that its copies and layers are kept under."""
    if model := find_pulled(name, pulled):
        bare = str(model.id._replace(quant=""))
        is_same = {one for one in (*derived, bare) if _means(one, model, pulled)}
        return model, {model.name, *is_same}
    if found := {one for one in derived if name in (one, one.partition("/")[2])}:
        return None, found
    close = closest(name, [*(one.name for one in pulled), *derived])
    advice = f"Try {close}." if close else "pipeline-ctl list shows what there is."
    raise InputError(f"There is no model {name!r:.200}. {advice}")


def _means(name: str, model: Pulled, pulled: list[Pulled]) -> bool:
    try:
        return "/" in name and find_pulled(name, pulled) is model
    except InputError:
        return False


def _remove_copy(copy: KeptCopy) -> int:
    shutil.rmtree(copy.folder)
    return copy.bytes


def _warn_of_spared(machine: str, size: int) -> bool:
    if size:
        log.warning("%s stays on %s, since a worker has it loaded", shown_size(size), machine)
    return bool(size)


def _ask_workers(
    params: ContextParams, addresses: list[str], remove: Collection[str]
) -> tuple[dict[str, CachedModels], bool]:
    return ask_all(params, addresses, ControlTag.CACHE, CacheRequest(tuple(remove)), CachedModels)
