"""The bytes that decoding one token must read, and how fast this machine can read them."""

from statistics import fmean

from pipeline.model.checkpoint import Checkpoint
from pipeline.model.config import EMBEDDING, OUTPUT, OUTPUT_NORM, MixerCost
from pipeline.model.files.copies import loaded_type
from pipeline.model.files.tensor import row_bytes
from pipeline.model.stage import share_read
from pipeline.params import ContextParams

from .workloads import Workload

_PASSES = 3


def bytes_per_token(checkpoint: Checkpoint, params: ContextParams, workload: Workload) -> int:
    """The layers' weights, the output matrix, and the layers' state on average over the decode.

    Of the experts, only those that a token uses count. An embedding counts only as a tied output
    matrix: the lookup reads a single row of it.
    """
    config, quant = checkpoint.config, params.quant
    lengths = range(workload.decode_start + 1, workload.decode_start + workload.generate + 1)
    total: float = _loaded_size(checkpoint, OUTPUT_NORM, quant) if config.final_norm else 0
    total += _loaded_size(checkpoint, OUTPUT if checkpoint.has(OUTPUT) else EMBEDDING, quant)
    for layer, block in enumerate(config.blocks):
        for name in filter(
            checkpoint.has, (f"blk.{layer}.{name}" for name in block.tensors(config.hidden))
        ):
            total += _loaded_size(checkpoint, name, quant) * share_read(block, name)
        total += _state_read(block.mixer.cost(params.cache_type), lengths)
    return round(total)


def _loaded_size(checkpoint: Checkpoint, name: str, quant: str | None) -> int:
    tensor = checkpoint.tensor(name)
    return tensor.height * row_bytes(loaded_type(name, tensor, quant), tensor.shape[-1])


def _state_read(cost: MixerCost, lengths: range) -> float:
    seen = fmean(min(length, cost.window or length) for length in lengths)
    return seen * cost.position_read + fmean(lengths) * cost.lasting_bytes + cost.state_bytes


def read_bandwidth(threads: int) -> float:
    """Bytes a second: the best of a few passes, so that a share of it errs on the low side."""
    from pipeline.kernels.native import memory_bandwidth  # absent where there was no compiler

    return max(memory_bandwidth(threads) for _ in range(_PASSES))
