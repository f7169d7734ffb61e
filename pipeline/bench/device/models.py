"""Models of real shapes, whose random weights need no file, and their speed on a GPU."""

import time
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import TokenType

from pipeline.bench.ring_runs import RingRuns
from pipeline.bench.traffic import bytes_per_token
from pipeline.bench.workloads import DECODE, PREFILL, Workload
from pipeline.cluster.plan.costs import model_costs
from pipeline.cluster.plan.layout import GPU_SCRATCH
from pipeline.engine.api.engine import Engine
from pipeline.errors import DeviceError
from pipeline.kernels.interface import Bytes
from pipeline.kernels.random_weights import random_matrix
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.config import OUTPUT, BlockConfig, ModelConfig, Shape
from pipeline.model.config.attention import AttentionConfig, RopeConfig
from pipeline.model.config.feed_forward import ExpertsConfig, MlpConfig
from pipeline.model.files.reader import Gguf
from pipeline.model.files.source import Folder
from pipeline.model.files.tensor import Tensor
from pipeline.model.files.weights import Recipe, Weights
from pipeline.params import ContextParams

_DISTINCT_ROWS = 509
# The layers of a random model soon make all tokens alike, and all would then choose the same
# experts. An embedding that outweighs the layers spreads the tokens over the experts.
_EMBEDDING_SCALE = 4096.0
_TOKENIZER = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))],
    "tokenizer.ggml.token_type": [int(TokenType.UNKNOWN)] + [int(TokenType.BYTE)] * 256,
    "tokenizer.ggml.scores": [0.0] * 257,
    "tokenizer.ggml.add_bos_token": False,
}
RUNS = 5
_CHUNK, _CONTEXT = 512, 576
_MEMORY_SHARE = 0.92
_CAUTION = 0.8  # the share of the time that is left that is counted on
_GROWTH = 4


class ModelShape(NamedTuple):
    """The sizes of a model whose layers are all alike."""

    name: str
    layers: int
    hidden: int
    vocabulary: int
    attention: AttentionConfig
    feed_forward: MlpConfig | ExpertsConfig


LLAMA_2_7B = ModelShape(
    "Llama-2-7B",
    layers=32,
    hidden=4096,
    vocabulary=32000,
    attention=AttentionConfig(32, 32, 128, 128**-0.5, RopeConfig(1e4)),
    feed_forward=MlpConfig(11008),
)
QWEN3_30B_A3B = ModelShape(
    "Qwen3-30B-A3B",
    layers=48,
    hidden=2048,
    vocabulary=151936,
    attention=AttentionConfig(32, 4, 128, 128**-0.5, RopeConfig(1e6), head_norms=True),
    feed_forward=ExpertsConfig(128, 8, 768),
)


class RandomCheckpoint(Checkpoint):
    """A model of random weights, typed as in llama.cpp's Q4_0 files: Q6_K output, F32 routers."""

    def __init__(self, shape: ModelShape, layers: int) -> None:
        blocks = (BlockConfig(shape.attention, shape.feed_forward),) * layers
        config = ModelConfig("random", shape.hidden, shape.vocabulary, 4096, 1e-5, blocks)
        config = replace(config, embedding_scale=_EMBEDDING_SCALE)
        self._shapes = config.end_tensors()
        for layer in range(layers):
            self._shapes |= config.layer_tensors(layer)
        recipes = dict.fromkeys(self._shapes, Recipe(sources=()))
        reader = Gguf(config.architecture, lambda keys: config)
        weights = Weights(
            "gguf", Folder(Path()), reader, config, recipes, {}, lambda blob: {}, _TOKENIZER
        )
        super().__init__(shape.name, weights, lambda: weights)

    def stored_type(self, name: str) -> str:
        if len(self._shapes[name]) == 1 or "ffn_gate_inp" in name:
            return "F32"
        return "Q6_K" if name == OUTPUT else "Q4_0"

    def tensor(self, name: str) -> Tensor:
        return random_tensor(name, self.stored_type(name), self._shapes[name])


def random_tensor(name: str, kind: str, shape: Shape) -> Tensor:
    """Its rows repeat after a few hundred, which no cache gains by: caches go by address."""
    rows, first = _distinct_rows(kind, shape[-1]), zlib.crc32(name.encode())

    def read(start: int, stop: int) -> Bytes:
        return rows[np.arange(first + start, first + stop) % len(rows)]

    return Tensor(name, kind, shape, read)


@cache
def _distinct_rows(kind: str, columns: int) -> Bytes:
    return random_matrix(kind, _DISTINCT_ROWS, columns).read(0, _DISTINCT_ROWS)


def growing_sizes(first: int, most: int, deadline: float) -> Iterator[int]:
    """Rising sizes, for a loop whose body takes time in proportion and should end by `deadline`.

    It goes straight to `most` as soon as the last size's time shows that this fits.
    """
    size, before = min(first, most), 0
    while size > before:
        began = time.monotonic()
        yield size
        now = time.monotonic()
        affordable = int(size * _CAUTION * (deadline - now) / max(now - began, 1e-9))
        size, before = most if affordable >= most else min(affordable, _GROWTH * size), size


def layers_that_fit(model: ModelShape, free_memory: int) -> int:
    """A little fewer than the planner would put on the device, so that it moves none to the CPU."""
    costs = model_costs(RandomCheckpoint(model, 1), None, "f16")
    (layer,) = costs.layers
    activations = 8 * 4 * _CHUNK * (costs.widest + 3 * costs.hidden)  # eight copies, as floats
    room = _MEMORY_SHARE * free_memory - GPU_SCRATCH - activations - costs.ends
    each = layer.dense + layer.experts + layer.cache(3 * _CONTEXT)  # a pool grows in large steps
    return min(max(int(room // each), 0), model.layers)


def time_model(
    device: str, model: ModelShape, layers: int, phase: str, most: int, deadline: float
) -> dict[str, Any]:
    """The fields of a ModelSpeed, with as many of `most` tokens as the deadline allows.

    As in llama-bench, both phases start from an empty cache.
    """
    ring_runs, checkpoint = _loaded(device, model, layers)
    for tokens in growing_sizes(4, most, deadline):
        prompt, generate = (1, tokens) if phase == DECODE else (tokens, 0)
        workload = Workload("prompt", prompt, generate, (phase,))
        warm_up = ring_runs.run(workload)[phase]
    runs: list[float] = []
    wanted = RUNS if layers == model.layers else 1  # fewer layers are mostly a step towards more
    while len(runs) < wanted and tokens / warm_up < _CAUTION * (deadline - time.monotonic()):
        runs.append(ring_runs.run(workload)[phase])

    cuts = []
    if tokens < most:
        cuts.append(f"{tokens} of {most} tokens")
    if len(runs) < RUNS:
        cuts.append(f"{len(runs)} of {RUNS} runs" if runs else "only the warm-up run")
    size = bytes_per_token(checkpoint, ContextParams(model=model.name), workload) if generate else 0
    return {
        "layers": layers,
        "tokens": tokens,
        "runs": runs or [warm_up],
        "bytes_per_token": size or None,
        "cuts": cuts,
    }


@cache
def _loaded(device: str, model: ModelShape, layers: int) -> tuple[RingRuns, RandomCheckpoint]:
    """The ring lasts as long as the process."""
    checkpoint = RandomCheckpoint(model, layers)
    options = {"context": _CONTEXT, "chunk_size": _CHUNK, "draft": "none", "on_failure": "fail"}
    params = ContextParams.of(model=checkpoint.name, device=device, gpu_layers=layers, **options)
    engine = Engine(params, checkpoint=checkpoint)
    if engine.ranks()[0].backend != "gpu":
        raise DeviceError(f"{device} has no room for all of {layers} layers")
    ring_runs = RingRuns(engine)
    ring_runs.run(Workload("prompt", 4, 3, (PREFILL, DECODE)))  # which loads the kernels
    return ring_runs, checkpoint
