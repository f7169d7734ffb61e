"""The batches that a rank need not compute, since a rejected draft has made them useless."""

from collections.abc import Iterable
from typing import Any

from pipeline.batch import Batch
from pipeline.comm.wire import field
from pipeline.errors import WireError
from pipeline.kernels.interface import Floats
from pipeline.params.draft import MAX_DEPTH
from pipeline.trace.recorder import Kind, Recorder

from .model_runner import ModelRunner

_REMEMBERED = 64 * MAX_DEPTH  # far more than can be in flight, and the oldest go first


def parse_skip(meta: dict[str, Any]) -> list[int]:
    ids: list[int] = field(meta, "batches", list)
    if len(ids) > MAX_DEPTH or not all(type(one) is int and one >= 0 for one in ids):
        raise WireError(f"a skip names up to {MAX_DEPTH} batches, by their ids")
    return ids


class CancelledBatches:
    """Of one epoch. One thread may `add` while another computes.

    A run goes on from the one before it, so a rank that skips one must skip those behind it. They
    are named together, and become known here in one step.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._ids: tuple[int, ...] = ()

    def add(self, ids: Iterable[int]) -> None:
        self._ids = (*self._ids, *ids)[-_REMEMBERED:]

    def apply(self, batch: Batch, x: Floats, runner: ModelRunner) -> tuple[Batch, Floats]:
        """A useless batch loses its spans for good. Its forks, releases and commits still go on."""
        if not batch.drafted or batch.id not in self._ids:
            return batch, x
        self._recorder.lap(Kind.SKIP, batch)
        runner.skipped_tokens += batch.tokens
        return batch._replace(spans=(), drafted=0), x[:0]
