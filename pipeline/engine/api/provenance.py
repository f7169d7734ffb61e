"""What made a result: all that is needed to repeat it, or to tell it from another."""

from dataclasses import dataclass
from importlib.metadata import version

from pipeline.model.checkpoint import Checkpoint
from pipeline.model.manifest import model_hash

from .engine import Engine


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """The lists have an entry for each rank, but for `cuts`."""

    model_hash: str
    release: str
    processors: list[str]
    devices: list[str]  # the backend, and its instruction set or GPU
    threads: list[int]
    quantisation: str  # --quant, or else the stored types of the head's matrices
    cache_type: str
    cuts: list[int]  # the layers before each link
    seed: int | None


def provenance(engine: Engine, seed: int | None) -> Provenance:
    """Starts the ring. The first call for a local model reads all of it."""
    ranks, params = engine.ranks(), engine.params
    return Provenance(
        model_hash=model_hash(engine.checkpoint),
        release=release(),
        processors=[rank.processor for rank in ranks],
        devices=[f"{rank.backend} {rank.isa}" for rank in ranks],
        threads=[rank.threads for rank in ranks],
        quantisation=params.quant or _stored_types(engine.checkpoint, ranks[0].layers),
        cache_type=params.cache_type,
        cuts=sorted({start for rank in ranks for start, _ in rank.layers} - {0}),
        seed=seed,
    )


def release() -> str:
    return version("pipeline-run")


def _stored_types(checkpoint: Checkpoint, windows: list[list[int]]) -> str:
    """Of the head's layers, since it may not have downloaded the others."""
    names = checkpoint.layer_tensors([layer for window in windows for layer in range(*window)])
    tensors = map(checkpoint.tensor, names)
    return "+".join(sorted({one.type.lower() for one in tensors if len(one.shape) > 1}))
