"""The options of `pipeline-bench codecs`, other than those of the ring."""

import os
from dataclasses import MISSING, dataclass, replace
from typing import Any

from pipeline.address import listed
from pipeline.bench.link import LinkShape, as_link
from pipeline.comm.codecs import datatypes
from pipeline.comm.codecs.datatypes import EXACT
from pipeline.errors import InputError
from pipeline.options import Params, integer, number, option
from pipeline.params import CommParams, ContextParams

from .cuts import check_cuts

_USUAL_PERCENTAGES = (10, 25, 50)


def _datatypes(value: Any) -> tuple[str, ...]:
    return tuple(map(datatypes.normal_form, listed(value)))


def _percentages(value: Any) -> tuple[float, ...]:
    return tuple(map(number(1, 100), listed(value)))


def codec_label(datatype: str, sparse_percentage: float | None) -> str:
    return datatype if sparse_percentage is None else f"{datatype} {sparse_percentage:g}%"


@dataclass(frozen=True)
class Candidate:
    """One codec to measure."""

    comm: CommParams
    sparse_percentage: float | None  # None where it plays no part
    coded_links: int  # those that count, from link 0 on; the hop back only if it is not f32

    def __str__(self) -> str:
        return codec_label(self.comm.datatype, self.sparse_percentage)


# fmt: off
@dataclass(frozen=True, kw_only=True)
class CodecsParams(Params):
    file: str = option(MISSING, os.fspath, "TEXT", "the text; - is standard input", "sweep", "-f")
    comm_datatype: tuple[str, ...] | None = option(
        None, _datatypes, "A,B", "the datatypes to compare with f32 (default: all)", "sweep")
    comm_sparse_percentage: tuple[float, ...] | None = option(
        None, _percentages, "P,Q",
        "what each sparse type keeps (default: 50, or 10,25,50 with all datatypes)", "sweep")
    windows: int | None = option(
        None, integer(1, 1 << 31), "N",
        "use only the text's first N windows, each of -c tokens or 512", "sweep", "--chunks")
    cuts: tuple[str, ...] | None = option(
        None, check_cuts, "CUTS",
        "layers before the cut, to sweep: 8,16 or 4-28:4 or all; by slash for more ranks, as in "
        "2-14/16/24", "sweep")
    link: LinkShape | None = option(  # noqa: RUF009
        None, as_link, "RATE,DELAY", "slow each link of a --local ring, as in 50mbit,5ms", "sweep")
    # fmt: on

    def candidates(self, ring: ContextParams) -> list[Candidate]:
        """f32 and then each other codec, once. Refuses options that do not fit the ring."""
        self._check_with(ring)
        usual = (CommParams().sparse_percentage,) if self.comm_datatype else _USUAL_PERCENTAGES
        found = []
        for datatype in dict.fromkeys([EXACT, *(self.comm_datatype or datatypes.names())]):
            comm = replace(ring, comm=replace(ring.comm, datatype=datatype)).comm
            links = ring.ranks - (datatypes.per_link(datatype, ring.ranks)[-1] == EXACT)
            if not datatypes.is_sparse(datatype):
                found.append(Candidate(comm, None, links))
                continue
            for kept in dict.fromkeys(self.comm_sparse_percentage or usual):
                found.append(Candidate(replace(comm, sparse_percentage=kept), float(kept), links))
        return found

    def _check_with(self, ring: ContextParams) -> None:
        if ring.ranks < 2:
            raise InputError(
                "a ring of one rank has no link for a codec to work on. "
                "Give --local 2 or more, or --peers."
            )
        if ring.rank:
            raise InputError(f"the bench is rank 0; start rank {ring.rank} with pipeline-run")
        if self.link and not ring.local:
            raise InputError("--link needs --local with 2 ranks or more.")
        if self.cuts and ring.layer_split:
            raise InputError("--cuts and --layer-split conflict: both place the layers")
