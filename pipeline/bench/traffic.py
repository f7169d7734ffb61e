"""The bytes that decoding one token must read, and how fast this machine can read them."""

import contextlib
import math
from collections.abc import Callable, Iterator
from statistics import fmean

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from pipeline.bench.workloads import Workload
from pipeline.kernels.interface import FLOAT_TYPES
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.config import EMBEDDING, OUTPUT, OUTPUT_NORM
from pipeline.model.config.attention import AttentionConfig
from pipeline.params import ContextParams

_PASSES = 3


def bytes_per_token(checkpoint: Checkpoint, params: ContextParams, workload: Workload) -> int:
    """The layers' weights, the output matrix, and the cache on average over the decode.

    An embedding counts only as a tied output matrix: the lookup reads a single row of it.
    """
    config = checkpoint.config
    output = OUTPUT if checkpoint.has(OUTPUT) else EMBEDDING
    names = [*checkpoint.layer_tensors(range(config.layers)), OUTPUT_NORM]
    weights = sum(_loaded_size(checkpoint, name, params.quant) for name in names)
    weights += _loaded_size(checkpoint, output, params.quant and "q8_0")  # it keeps 8 bits
    lengths = range(workload.decode_start + 1, workload.decode_start + workload.generate + 1)
    values = sum(
        fmean(min(n, mixer.window or n) for n in lengths) * 2 * mixer.kv_heads * mixer.head_dim
        for block in config.blocks
        if isinstance(mixer := block.mixer, AttentionConfig)
    )
    return weights + _size(values, params.cache_type)


def _loaded_size(checkpoint: Checkpoint, name: str, quant: str | None) -> int:
    _, tensor = checkpoint.locate(name)
    is_float_matrix = tensor.type in FLOAT_TYPES and len(tensor.shape) == 2
    if quant and is_float_matrix and tensor.shape[1] % 32 == 0:
        return _size(math.prod(tensor.shape), quant)
    return tensor.size


def _size(values: float, kind: str) -> int:
    block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[kind.upper()]]
    return round(values * block_bytes / block)


@contextlib.contextmanager
def bandwidth_meter() -> Iterator[Callable[[int], float]]:
    """Threads -> bytes a second. The best of a few passes, so that a share errs on the low side."""
    from pipeline.kernels.native import memory_bandwidth  # absent where there was no compiler

    yield lambda threads: max(memory_bandwidth(threads) for _ in range(_PASSES))
