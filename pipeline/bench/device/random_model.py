"""Models of real shapes with random weights, which are made up as they load and need no file."""

import zlib
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gguf import TokenType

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
    """Its tensors have the types of llama.cpp's Q4_0 files: Q6_K output, and F32 routers."""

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
