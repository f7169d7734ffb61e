"""The bytes that decoding one token must read, and how fast this machine can read them."""

import math
from statistics import fmean

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from pipeline.model.checkpoint import Checkpoint
from pipeline.model.config import EMBEDDING, OUTPUT, OUTPUT_NORM, PartConfig
from pipeline.model.config.attention import AttentionConfig, LatentConfig
from pipeline.model.config.recurrent import RecurrentConfig
from pipeline.model.files.copies import loaded_type
from pipeline.model.stage import share_read
from pipeline.params import ContextParams

from .workloads import Workload

_PASSES = 3
# How the blocks load their tensors under --quant, by the ends of the names.


def bytes_per_token(checkpoint: Checkpoint, params: ContextParams, workload: Workload) -> int:
    """The layers' weights, the output matrix, and the layers' state on average over the decode.

    Of the experts, only those that a token uses count. An embedding counts only as a tied output
    matrix: the lookup reads a single row of it.
    """
    config, quant = checkpoint.config, params.quant
    lengths = range(workload.decode_start + 1, workload.decode_start + workload.generate + 1)
    total: float = _loaded_size(checkpoint, OUTPUT_NORM, quant)
    total += _loaded_size(checkpoint, OUTPUT if checkpoint.has(OUTPUT) else EMBEDDING, quant)
    for layer, block in enumerate(config.blocks):
        for name in filter(checkpoint.has, config.layer_tensors(layer)):
            total += _loaded_size(checkpoint, name, quant) * share_read(block, name)
        total += _state_size(block.mixer, lengths, params.cache_type)
    return round(total)


def _loaded_size(checkpoint: Checkpoint, name: str, quant: str | None) -> int:
    tensor = checkpoint.tensor(name)
    return _size(math.prod(tensor.shape), loaded_type(name, tensor, quant))


def _state_size(mixer: PartConfig, lengths: range, cache_type: str) -> int:
    match mixer:
        case AttentionConfig():
            positions = fmean(min(length, mixer.window or length) for length in lengths)
            return _size(positions * 2 * mixer.kv_heads * mixer.head_dim, cache_type)
        case LatentConfig():
            return _size(fmean(lengths) * (mixer.kv_rank + mixer.rope_dim), cache_type)
        case RecurrentConfig():
            return _size(mixer.values * mixer.key_dim + mixer.channels * (mixer.taps - 1), "f32")
    raise TypeError(f"no mixer is described by a {type(mixer).__name__}")


def _size(values: float, kind: str) -> int:
    block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[kind.upper()]]
    return round(values * block_bytes / block)


def read_bandwidth(threads: int) -> float:
    """Bytes a second: the best of a few passes, so that a share of it errs on the low side."""
    from pipeline.kernels.native import memory_bandwidth  # absent where there was no compiler

    return max(memory_bandwidth(threads) for _ in range(_PASSES))
