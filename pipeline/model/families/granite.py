"""Granite: Llama with four multipliers, which its MoE and hybrid relatives share."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pipeline.model.config import BlockConfig, ModelConfig
from pipeline.model.config.attention import AttentionConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors
from pipeline.model.files.transformers_config import JsonKeys

from .llama import paired_in_gguf


def from_json(keys: JsonKeys, blocks: Iterable[BlockConfig]) -> ModelConfig:
    """The model of these blocks, with the multipliers applied."""
    attention, residual, embedding = (
        keys.number(f"{name}_multiplier", 1) for name in ("attention", "residual", "embedding")
    )
    return keys.model(
        (_scaled(block, attention, residual) for block in blocks),
        embedding_scale=embedding,
        logit_scale=1 / keys.number("logits_scaling", 1),
    )


def from_gguf(keys: GgufKeys, blocks: Iterable[BlockConfig]) -> ModelConfig:
    """The same. A multiplier of 0 stands for none."""
    attention, residual, embedding, logits = (
        keys.decimal(key) if keys.get(key) else None
        for key in ("attention.scale", "residual_scale", "embedding_scale", "logit_scale")
    )
    return keys.model(
        (_scaled(block, attention, residual or 1.0) for block in blocks),
        embedding_scale=embedding or 1.0,
        logit_scale=1 / (logits or 1),
    )


def _scaled(block: BlockConfig, attention: float | None, residual: float) -> BlockConfig:
    mixer: Any = block.mixer
    feed_forward: Any = block.feed_forward
    if attention and isinstance(mixer, AttentionConfig):
        mixer = replace(mixer, scale=attention)
    return BlockConfig(*(replace(part, residual_scale=residual) for part in (mixer, feed_forward)))


def _dense_from_json(keys: JsonKeys) -> ModelConfig:
    return from_json(keys, [BlockConfig(keys.attention(), keys.mlp())] * keys.layers)


def _dense_from_gguf(keys: GgufKeys) -> ModelConfig:
    rotates = keys.get("rope.scaling.finetuned", True)  # llama.cpp's switch for Granite's rope
    attention = keys.attention() if rotates else keys.attention(rope=None)
    return from_gguf(keys, [BlockConfig(attention, keys.mlp())] * keys.layers)


READERS = (
    Safetensors("granite", _dense_from_json, defaults={"max_position_embeddings": 2048}),
    Gguf("granite", _dense_from_gguf, paired_in_gguf),
)
