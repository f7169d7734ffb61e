from safetensors.torch import load, save_file

from tests.families import rope
from tests.families.qwen_hybrid import VISION

_TEXT = {"head_dim": 32, **rope("default", 5e6, mrope_section=[6, 5, 5], mrope_interleaved=True)}
_VISION = VISION | {"deepstack_visual_indexes": [0]}

VARIANTS = {
    "qwen3-vl": {
        "model_type": "qwen3_vl_text",
        **_TEXT,
        "tie_word_embeddings": True,
        "multimodal": {"model_type": "qwen3_vl", "vision_config": _VISION},
    },
    "qwen3-vl-moe": {
        "model_type": "qwen3_vl_moe_text",
        **_TEXT,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 96,  # so that neither fused matrix is square
        "multimodal": {"model_type": "qwen3_vl_moe", "vision_config": _VISION},
    },
}


def _transpose_experts(folder):
    for shard in folder.glob("*.safetensors"):
        tensors = load(shard.read_bytes())
        fused = {name: t.mT.contiguous() for name, t in tensors.items() if ".experts." in name}
        save_file(tensors | fused, shard, {"format": "pt"})


AS_PUBLISHED = {"qwen3_vl_moe": _transpose_experts}
