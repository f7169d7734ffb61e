"""Qwen3-VL's text model, dense and with experts. For text, its three-part rotation is plain."""

from dataclasses import replace
from functools import partial

from pipeline.errors import InputError
from pipeline.model.config import BlockConfig, ModelConfig
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.files.reader import Gguf, Safetensors, expert_rules
from pipeline.model.files.rules import Rules, stored
from pipeline.model.files.tensor import Tensor
from pipeline.model.files.transformers_config import JsonKeys

from . import qwen, qwen_moe


def _dense(keys: JsonKeys) -> ModelConfig:
    return keys.model([BlockConfig(keys.attention(head_norms=True), keys.mlp())] * keys.layers)


def _sparse(keys: JsonKeys) -> ModelConfig:
    """Routing weights are always normalised, whatever `norm_topk_prob` says."""
    keys = replace(keys, values={**keys.values, "norm_topk_prob": True})
    attention = keys.attention(head_norms=True)
    parts = qwen_moe.feed_forwards(keys, shared=False)
    return keys.model(BlockConfig(attention, part) for part in parts)


def _upright(axis: int, size: int, tensor: Tensor) -> Tensor:
    """The published files have their fused experts transposed, which only the shape shows."""
    if tensor.shape[1:] == (size, size):
        raise InputError(f"{tensor.label} is square, so it cannot be told which way it is stored.")
    return tensor if tensor.shape[axis : axis + 1] == (size,) else tensor.transposed()


def _rules(mixer: object, experts: object) -> Rules:
    if not isinstance(experts, ExpertsConfig):
        return {}
    gate_up = stored("mlp.experts.gate_up_proj").then(partial(_upright, 1, 2 * experts.width))
    down = stored("mlp.experts.down_proj").then(partial(_upright, 2, experts.width))
    return expert_rules("mlp.experts", experts.count, experts.width, fused=(gate_up, down))


_SHARED = {"max_position_embeddings": 128000, "rope_theta": 500000.0}
_DENSE = _SHARED | {"head_dim": 128, "num_key_value_heads": 32}
_SPARSE = _SHARED | {"num_key_value_heads": 16}

READERS = (
    Safetensors("qwen3_vl_text", _dense, defaults=_DENSE),
    Safetensors("qwen3_vl_moe_text", _sparse, _rules, defaults=_SPARSE),
    Gguf("qwen3vl", partial(qwen.from_gguf, head_norms=True)),
    Gguf("qwen3vlmoe", partial(qwen_moe.from_gguf, qwen3=True)),
)
