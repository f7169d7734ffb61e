"""A BERT or an XLM-RoBERTa in memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.kernels.encoder import encoder_attention
from pipeline.kernels.interface import Array, Floats, Ids, Matrix, Ops, PlainMlp
from pipeline.model.checkpoint import as_matrix
from pipeline.model.config import EMBEDDING
from pipeline.model.files.dequantise import dequantised
from pipeline.model.files.tensor import row_bytes

from .bert_files import POSITIONS, TYPES, BertFiles
from .layer import EncoderLayer, Linear, RowNorm


class Text(NamedTuple):
    """One input of an embedder or a reranker, with its special tokens."""

    tokens: Ids
    first_pooled: int = 0  # the tokens before this one are a prompt that is left out of the vector
    second: int = 0  # where a pair's second text starts; 0 if there is none


class Bert:
    """The embeddings stay on the host, as stored, and the layers are in `ops`."""

    def __init__(self, files: BertFiles, ops: Ops, quant: str | None) -> None:
        self._ops, config = ops, files.config
        self._config = config

        def vector(*names: str) -> Array:
            return ops.upload(np.concatenate([files.tensors[name].floats() for name in names]))

        def linear(*names: str) -> Linear:
            weights = (f"{name}.weight" for name in names)
            stored = [as_matrix(name, files.loaded(name, quant)) for name in weights]
            ops.prepare(stored)
            matrices: tuple[Matrix, ...] = tuple(map(ops.matrix, stored))
            return Linear(matrices, vector(*(f"{name}.bias" for name in names)))

        def norm(name: str) -> RowNorm:
            return RowNorm(vector(f"{name}.weight"), vector(f"{name}.bias"), config.eps)

        def layer(at: str) -> EncoderLayer:
            up, down = linear(f"{at}.ffn_up"), linear(f"{at}.ffn_down")
            return EncoderLayer(
                encoder_attention(config.heads, config.hidden // config.heads),
                (linear(*(f"{at}.attn_{name}" for name in "qkv")),),
                linear(f"{at}.attn_output"),
                PlainMlp(up.matrices[0], up.bias, down.matrices[0], down.bias, config.activation),
                norm(f"{at}.attn_output_norm"),
                norm(f"{at}.layer_output_norm"),
                norms_last=True,
            )

        words = as_matrix(EMBEDDING, files.loaded(EMBEDDING, quant))
        self._word_type = words.type
        self._words = np.empty((words.rows, row_bytes(words.type, words.columns)), np.uint8)
        for first, rows in words.pieces(1):
            self._words[first : first + len(rows)] = rows
        self._positions = files.tensors[POSITIONS].floats()
        self._second_type: Floats | None = None  # what it adds beyond the first
        if TYPES in files.tensors:
            types = files.tensors[TYPES].floats()
            self._positions += types[0]
            self._second_type = types[1] - types[0] if len(types) > 1 else None
        self._norm = norm("token_embd_norm")
        self._layers = [layer(f"blk.{n}") for n in range(config.layers)]

    def encode(self, texts: Sequence[Text]) -> list[Floats]:
        """Each text's rows after the last layer. One thread at a time may call this."""
        ops, lengths = self._ops, [len(text.tokens) for text in texts]
        tokens, ends = np.concatenate([text.tokens for text in texts]), np.cumsum(lengths)[:-1]
        stored = self._words.take(tokens, 0)
        rows = dequantised(self._word_type, stored, self._config.hidden)
        for text, own in zip(texts, np.split(rows, ends), strict=True):
            own += self._positions_of(text.tokens)
            if text.second and self._second_type is not None:
                own[text.second :] += self._second_type
        x = self._norm(ops, ops.upload(rows))
        for layer in self._layers:
            x = layer(ops, x, lengths)
        return np.split(ops.download(x), ends)

    def _positions_of(self, tokens: Ids) -> Floats:
        if (padding := self._config.padding) is None:
            return self._positions[: len(tokens)]
        counts = tokens != padding
        return np.asarray(self._positions[np.cumsum(counts) * counts + padding])
