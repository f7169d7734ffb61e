"""What a sweep of codecs ranges over: the codecs with their options, and the cuts."""

import hashlib
import inspect
import logging
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple

from pipeline.bench.params import CodecsParams
from pipeline.comm.codecs import datatypes
from pipeline.comm.codecs.datatypes import AUTO, EXACT
from pipeline.errors import InputError
from pipeline.params import CommParams, ContextParams
from pipeline.placement import illegal_cut

from .report import codec_label

log = logging.getLogger(__name__)

MAX_PLACEMENTS = 1000
_USUAL_PERCENTAGES = (10, 25, 50)


class Candidate(NamedTuple):
    """One codec to measure."""

    comm: CommParams
    sparse_percentage: float | None  # None where it plays no part
    links: tuple[str, ...]  # what each sends, with every option; the link back to the head is last
    exchange: str
    plugin_hashes: tuple[str, ...]  # a digest of each file that defines one of its plugins

    def __str__(self) -> str:
        return codec_label(self.comm.datatype, self.sparse_percentage)

    @property
    def key(self) -> str:
        """The same for all spellings of one codec. An edited plugin is another codec."""
        datatype = f"{'/'.join(self.links)}/exchange={self.exchange}"
        return " ".join([datatype, str(self.sparse_percentage), *self.plugin_hashes])

    @property
    def depends_on_the_link(self) -> bool:
        return AUTO in self.links

    @property
    def coded_links(self) -> int:
        """Those that count, from link 0 on; the link back only if it is not f32."""
        return len(self.links) - (self.links[-1] == EXACT)

    def by_cut(self, ring: ContextParams) -> list["Candidate"]:
        """For each coded link, this codec on that link alone."""
        alone = (
            [entry if at == link else EXACT for at, entry in enumerate(self.links)]
            for link in range(self.coded_links)
        )
        return [_candidate(ring, "/".join(one), self.comm.sparse_percentage) for one in alone]


def _candidate(ring: ContextParams, datatype: str, kept: float) -> Candidate:
    comm = replace(ring, comm=replace(ring.comm, datatype=datatype, sparse_percentage=kept)).comm
    entries = *datatypes.per_link(comm.datatype, ring.stages), datatypes.for_exchange(comm.datatype)
    *links, exchange = (datatypes.resolve(entry).text for entry in entries)
    percentage = float(kept) if datatypes.is_sparse(datatype) else None
    return Candidate(comm, percentage, tuple(links), exchange, _plugin_hashes(entries))


def _plugin_hashes(entries: Sequence[str]) -> tuple[str, ...]:
    found = {}
    for one in map(datatypes.resolve, entries):
        with suppress(OSError, TypeError):  # a notebook's is in no file
            if one.plugin:
                code = Path(one.plugin.file or inspect.getfile(one.plugin.encode)).read_bytes()
                found[one.name] = hashlib.sha256(code).hexdigest()[:16]
    return tuple(found.values())


def candidates(ring: ContextParams, options: CodecsParams) -> tuple[list[Candidate], Candidate]:
    """f32 and then each other codec, once, and the baseline. Refuses what does not fit the ring."""
    if ring.ranks < 2:
        raise InputError(
            "a ring of one rank has no link for a codec to work on. "
            "Give --local 2 or more, or --peers."
        )
    if ring.rank:
        raise InputError(f"the bench is rank 0; start rank {ring.rank} with pipeline-run")
    if any(options.links) and not ring.local:
        raise InputError("--link needs --local with 2 ranks or more.")
    if options.cuts and ring.layer_split:
        raise InputError("--cuts and --layer-split conflict: both place the layers")
    usual = (CommParams().sparse_percentage,) if options.comm_datatype else _USUAL_PERCENTAGES
    percentages = options.comm_sparse_percentage or usual
    found: dict[str, Candidate] = {}
    for datatype in _swept([EXACT, *(options.comm_datatype or datatypes.names())], options.axes):
        for kept in percentages if datatypes.is_sparse(datatype) else percentages[:1]:
            one = _candidate(ring, datatype, kept)
            if str(earlier := found.setdefault(one.key, one)) != str(one):
                log.info("%s is left out, since on this ring it is %s", one, earlier)
    name, kept = options.baseline, percentages[0]
    if labelled := re.fullmatch(r"(.+) ([0-9.]+)%", name):
        name, kept = labelled.groups()  # type: ignore[assignment]
    try:
        baseline = _candidate(ring, name, kept)
    except InputError as error:
        raise InputError(f"--baseline: {error}") from None
    baseline = found.setdefault(baseline.key, baseline)
    return list(found.values()), baseline


def _swept(listed: Sequence[str], axes: Mapping[str, list[str]]) -> Iterator[str]:
    """Each datatype with each value of the swept options that it has, and has not been given."""
    unused = dict(axes)
    for datatype in dict.fromkeys(listed):
        entries = {entry: _open_options(entry) for entry in datatype.split("/")}
        own = [name for name in axes if any(name in keys for keys in entries.values())]
        for values in product(*(axes[name] for name in own)):
            setting = dict(zip(own, values, strict=True))
            yield "/".join(
                entry
                + "".join(f":{entries[entry][n]}={setting[n]}" for n in own if n in entries[entry])
                for entry in datatype.split("/")
            )
        unused = {name: values for name, values in unused.items() if name not in own}
    for name in unused:
        raise InputError(f"--sweep {name}: none of the datatypes has that option left open")


def _open_options(entry: str) -> dict[str, str]:
    """By their names with dashes, as an axis has them."""
    keys = datatypes.resolve(entry.removeprefix("exchange=")).options
    return {key.replace("_", "-"): key for key in keys if f":{key}=" not in entry}


def placements(
    entries: Sequence[str], layers: int, ranks: int, illegal: Collection[int] = ()
) -> list[tuple[int, ...]]:
    """The cuts of each placement. A range yields only legal ones that leave every rank a layer."""
    found: dict[tuple[int, ...], None] = {}
    for entry in entries:
        choices = [_choices(part, layers) for part in entry.split("/")]
        if len(choices) != ranks - 1:
            example = "/".join(str(layers * rank // ranks) for rank in range(1, ranks))
            raise InputError(
                f"--cuts: a ring of {ranks} ranks has {ranks - 1} cut{'s' * (ranks > 2)}, "
                f"as in {example}, and {entry} gives {len(choices)}"
            )
        if len(found) + math.prod(map(len, choices)) > MAX_PLACEMENTS:
            raise InputError(f"--cuts: that is more than {MAX_PLACEMENTS} combinations")
        rising = [cuts for cuts in product(*choices) if all(a < b for a, b in pairwise(cuts))]
        if not rising:
            raise InputError(f"--cuts: in {entry}, the numbers must rise")
        if not (legal := [cuts for cuts in rising if not set(cuts) & set(illegal)]):
            raise InputError(f"--cuts: {illegal_cut(layers, illegal, *rising[0])}")
        found |= dict.fromkeys(legal)
    return list(found)


def _choices(part: str, layers: int) -> range:
    if part == "all":
        return range(1, layers)
    span, _, step = part.partition(":")
    first, _, last = span.partition("-")
    if not 0 < int(first) < layers or not 0 < int(last or first) < layers:
        raise InputError(
            f"--cuts: the model has {layers} layers, so a cut is from 1 to {layers - 1}, not {part}"
        )
    return range(int(first), int(last or first) + 1, int(step or 1))
