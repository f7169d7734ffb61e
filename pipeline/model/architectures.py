"""The model families: how each differs from the plain decoder, and what its tensors are called.

Tensors go by their GGUF names everywhere; a family's name maps translate transformers' names.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pipeline.errors import InputError

EMBEDDING = "token_embd.weight"
OUTPUT_NORM = "output_norm.weight"
OUTPUT = "output.weight"
ROPE_FREQS = "rope_freqs.weight"  # divisors of the inverse frequencies; only in GGUF

_END_NAMES = {
    "model.embed_tokens.weight": EMBEDDING,
    "model.norm.weight": OUTPUT_NORM,
    "lm_head.weight": OUTPUT,
}
_LLAMA_LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_HEAD_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
_QKV = ("attn_q", "attn_k", "attn_v")


@dataclass(frozen=True)
class Architecture:
    name: str  # config.json's `model_type`, and GGUF's `general.architecture`
    layer_names: Mapping[str, str]  # transformers' module -> GGUF's; every one has a weight
    biases: tuple[str, ...] = ()  # the modules that may also have a bias
    bias_switch: str | None = None  # the config.json key without which they have none
    # Which layers config.json's `sliding_window` applies to.
    windows: Literal["none", "all", "by_layer"] = "none"
    interleaved_in_gguf: bool = False  # the rows of q and k pair up as (0, 1), (2, 3), ...
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys config.json leaves out

    @property
    def layer_weights(self) -> list[str]:
        return [f"{module}.weight" for module in self.layer_names.values()]

    @property
    def layer_biases(self) -> list[str]:
        return [f"{module}.bias" for module in self.biases]

    def translate(self, stored: str) -> str:
        """The GGUF name for one of transformers'. An unknown name comes back as it is."""
        match = re.fullmatch(r"model\.layers\.([0-9]+)\.(.+)\.(weight|bias)", stored)
        if match and match[2] in self.layer_names:
            return f"blk.{match[1]}.{self.layer_names[match[2]]}.{match[3]}"
        return _END_NAMES.get(stored, stored)


_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}

ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        Architecture(
            "llama",
            _LLAMA_LAYER,
            biases=(*_QKV, "attn_output"),
            bias_switch="attention_bias",
            interleaved_in_gguf=True,
            defaults={"max_position_embeddings": 2048},
        ),
        Architecture(
            "mistral",  # its GGUF files say "llama"
            _LLAMA_LAYER,
            windows="all",
            interleaved_in_gguf=True,
            defaults={
                "max_position_embeddings": 131072,
                "num_key_value_heads": 8,
                "sliding_window": 4096,
            },
        ),
        Architecture(
            "qwen2", _LLAMA_LAYER, biases=_QKV, windows="by_layer", defaults=_QWEN_DEFAULTS
        ),
        Architecture(
            "qwen3",
            _LLAMA_LAYER | _HEAD_NORMS,
            biases=(*_QKV, "attn_output"),
            bias_switch="attention_bias",
            windows="by_layer",
            defaults=_QWEN_DEFAULTS | {"head_dim": 128},
        ),
    )
}


def find_architecture(name: object, model: str) -> Architecture:
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise InputError(
            f"{model} has the unsupported architecture {name!r:.80}. "
            f"Supported: {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[name]
