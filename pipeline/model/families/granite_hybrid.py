"""Granite 4: Mamba-2 or attention, then a shared MLP with or without routed experts."""

import math
from dataclasses import replace

import numpy as np

from pipeline.model.config import BlockConfig, ModelConfig
from pipeline.model.config.attention import AttentionConfig
from pipeline.model.config.feed_forward import ExpertsConfig, MlpConfig
from pipeline.model.config.recurrent import MambaConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors
from pipeline.model.files.rules import Rules, stored
from pipeline.model.files.settings import Settings, scan_sizes, scan_sizes_from_gguf
from pipeline.model.files.transformers_config import JsonKeys

from . import granite, granite_moe, mixtral
from .llama import paired_in_gguf

_MAMBA = "mamba", "linear_attention"  # on the hub, and since transformers 5
NO_LIMIT = [0, math.inf], [0, {"__float__": "Infinity"}]


def _from_json(keys: JsonKeys) -> ModelConfig:
    keys.expect("time_step_limit", NO_LIMIT, "a limit on Mamba's time step")
    shared = keys.integer("shared_intermediate_size")
    part: MlpConfig | ExpertsConfig = MlpConfig(shared)
    if keys.get("num_local_experts"):
        part = replace(mixtral.experts_from_json(keys), shared_width=shared)
    rope = {} if keys.get("position_embedding_type") == "rope" else {"rope": None}
    names = "mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_conv"
    sizes = scan_sizes(keys, *names, values=keys.integer("mamba_expand", 2) * keys.hidden)
    conv_bias, bias = bool(keys.get("mamba_conv_bias", True)), bool(keys.get("mamba_proj_bias"))
    mixers = keys.attention(**rope), MambaConfig(*sizes, conv_bias=conv_bias, bias=bias)
    kinds = keys.layer_types(*_MAMBA, "attention", "full_attention") or ["mamba"] * keys.layers
    return granite.from_json(keys, [BlockConfig(mixers[kind in _MAMBA], part) for kind in kinds])


def _from_gguf(keys: GgufKeys) -> ModelConfig:
    shared = keys.integer("expert_shared_feed_forward_length", 0, low=0)
    part: MlpConfig | ExpertsConfig = MlpConfig(shared) if shared else keys.mlp()
    if keys.get("expert_count"):
        part = replace(mixtral.experts_from_gguf(keys), shared_width=shared)
    rope = {} if keys.get("rope.scaling.finetuned", True) else {"rope": None}  # llama.cpp's switch

    def mixer(kv_heads: int) -> AttentionConfig | MambaConfig:
        if kv_heads:
            return keys.attention(kv_heads=kv_heads, **rope)
        conv_bias, bias = (f"ssm_{name}.bias" in keys.tensors for name in ("conv1d", "in"))
        return MambaConfig(*scan_sizes_from_gguf(keys), conv_bias=conv_bias, bias=bias)

    counts = keys.counts_by_layer("attention.head_count_kv")
    return granite.from_gguf(keys, [BlockConfig(mixer(count), part) for count in counts])


def mamba_rules(module: str, mixer: object) -> Rules:
    groups = mixer.key_heads if isinstance(mixer, MambaConfig) else 1
    return {
        "ssm_in": stored(f"{module}.in_proj"),
        "ssm_conv1d": stored(f"{module}.conv1d"),
        "ssm_dt.bias": stored(f"{module}.dt_bias"),
        "ssm_a": stored(f"{module}.A_log").mapped(lambda log: -np.exp(log)),
        "ssm_d": stored(f"{module}.D"),
        "ssm_norm": stored(f"{module}.norm").mapped(lambda weight: weight.reshape(groups, -1)),
        "ssm_out": stored(f"{module}.out_proj"),
    }


def _json_rules(mixer: object, part: MlpConfig | ExpertsConfig) -> Rules:
    fused = stored("shared_mlp.input_linear")  # which MLX takes apart
    return {
        **mamba_rules("mamba", mixer),
        "ffn_gate": fused.part(0, part.width, part.width) | stored("mlp.gate_proj"),
        "ffn_up": fused.part(1, part.width, part.width) | stored("mlp.up_proj"),
        "ffn_down": stored("shared_mlp.output_linear", "mlp.down_proj"),
        **(granite_moe.moe_rules(mixer, part) if isinstance(part, ExpertsConfig) else {}),
    }


def gguf_rules(mixer: object, part: object) -> Rules:
    return paired_in_gguf(mixer, part) if isinstance(mixer, AttentionConfig) else {}


def _is_granite_4(keys: Settings) -> bool:
    """One with no Mamba layer is converted under Granite 3's name, but keeps this list."""
    return isinstance(keys.get("attention.head_count_kv"), list)


_DEFAULTS = {"max_position_embeddings": 2048, "mamba_n_groups": 1, "mamba_d_conv": 4}

READERS = (
    Safetensors("granitemoehybrid", _from_json, _json_rules, defaults=_DEFAULTS),
    Gguf("granitehybrid", _from_gguf, gguf_rules),
    Gguf("granite", _from_gguf, gguf_rules, when=_is_granite_4),
    Gguf("granitemoe", _from_gguf, gguf_rules, when=_is_granite_4),
)
