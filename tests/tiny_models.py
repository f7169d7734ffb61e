"""Tiny random models of every family, saved as safetensors and as GGUF, with a tokenizer."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import tokenizers
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from pipeline.model.files.blob import local_blob
from pipeline.model.files.gguf_model import parse_gguf
from tests import families

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_MERGES = (
    "Ġ t,h e,Ġt he,i n,e r,Ġ a,o n,r e,Ġ s,a t,e n,o r,i s,Ġ w,a n,Ġ b,e s,Ġ is,l l,in g,"
    "o u,Ġ o,Ġ c,i t,a r,u s,us er,Ġ f,e d"
)
MERGES = [tuple(pair.split()) for pair in _MERGES.split(",")]
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TOKENS = [
    *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()),
    *("".join(pair) for pair in MERGES),
    *SPECIAL_TOKENS,
]
BOS_ID = TOKENS.index("<|endoftext|>")  # never added to a prompt
EOS_ID = TOKENS.index("<|im_end|>")

_SHAPE = {
    "num_hidden_layers": 3,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": len(TOKENS),
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": BOS_ID,
    "eos_token_id": EOS_ID,
}


FAMILIES = {variant: module for module in families.modules() for variant in module.VARIANTS}
VARIANTS = {variant: module.VARIANTS[variant] for variant, module in FAMILIES.items()}
# Between them they have the main kinds of block: plain, sliding, shared and latent attention, both
# scans, and experts. Some checks run on the other variants only with --all.
ONE_OF_EACH_KIND = ("llama3", "gemma4-e", "gpt-oss", "deepseek-v3", "granite4", "qwen3.5-moe")


def build(variant: str, seed: int = 0, **config_overrides: Any) -> Any:
    """A float32 transformers model whose attention is sharp enough to show a wrong position."""
    values = copy.deepcopy(_SHAPE | VARIANTS[variant] | config_overrides)
    values = {key: value for key, value in values.items() if value is not ...}
    wrapper, attention = values.pop("multimodal", None), values.pop("attn_implementation", None)
    config, maker = transformers.AutoConfig.for_model(**values), transformers.AutoModelForCausalLM
    if wrapper:
        tied = {"tie_word_embeddings": values["tie_word_embeddings"]}
        config = transformers.AutoConfig.for_model(**tied | wrapper, text_config=config.to_dict())
        maker = transformers.AutoModelForImageTextToText
    model = maker.from_config(config, dtype=torch.float32, attn_implementation=attention)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in weights(model).items():
            noise = torch.randn(weight.shape, generator=generator)
            if name.endswith("bias"):
                weight.copy_(0.3 * noise)
            elif weight.ndim == 1:
                weight.copy_(1 + 0.2 * noise)
            else:
                gain = 1.5 if name.endswith(("q_proj.weight", "k_proj.weight")) else 1.0
                weight.copy_(gain * noise / weight.shape[-1] ** 0.5)
            if adjust := getattr(FAMILIES[variant], "adjust", None):
                adjust(name, weight)
        if adjust_model := getattr(FAMILIES[variant], "adjust_model", None):
            adjust_model(model)
    return model.eval()


def weights(model: Any) -> dict[str, torch.Tensor]:
    """Every float tensor that the model saves. A tied matrix comes only once."""
    saved = model.state_dict()
    named = [*model.named_parameters(), *model.named_buffers()]
    return {name: t.detach() for name, t in named if name in saved and t.is_floating_point()}


def save_safetensors(model: Any, folder: Path, shard_size: int | str | None = None) -> Path:
    """Save the model and its tokenizer in `folder`. `shard_size` is in bytes, or like "100KB"."""
    model.save_pretrained(folder, max_shard_size=shard_size or "50GB")
    for family in families.modules():
        if publish := getattr(family, "AS_PUBLISHED", {}).get(model.config.model_type):
            publish(folder)
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({token: id for id, token in enumerate(TOKENS)}, MERGES)
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": TOKENS[BOS_ID],
        "eos_token": TOKENS[EOS_ID],
        "add_bos_token": False,
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def save_gguf(
    model: Any, path: Path, type: str = "F32", split_max_tensors: int = 0, keep_window: bool = True
) -> Path:
    """Save a Llama, Mistral or dense Qwen of any shape, and return the file or its first part.

    `gguf_pins.save` does this for every family, but only in its variants' own shapes.

    The converter drops sliding windows, and so does `keep_window=False`. By default they are kept,
    under GGUF's standard keys, so that the file still is the model. Dynamic scaling has no key.
    """
    config = model.config
    architecture = "llama" if config.model_type == "mistral" else config.model_type
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split_max_tensors)
    _add_config(writer, config)
    if keep_window and getattr(config, "sliding_window", None):
        writer.add_sliding_window(config.sliding_window)
        if kinds := getattr(config, "layer_types", None):
            writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in kinds])
    add_tokenizer(writer, config.vocab_size)
    for name, values in _gguf_tensors(model, architecture).items():
        kind = gguf.GGMLQuantizationType[type if values.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    return finish(writer, path)


def finish(writer: gguf.GGUFWriter, path: Path) -> Path:
    first = writer.format_shard_names(path)[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first


def _add_config(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    rope = config.rope_parameters
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        if "truncate" in rope:
            writer.add_bool(f"{writer.arch}.rope.scaling.yarn_truncate", rope["truncate"])
        for key in {"attention_factor", "beta_fast", "beta_slow"} & set(rope):
            short = key.replace("attention", "attn")
            writer.add_float32(f"{writer.arch}.rope.scaling.yarn_{short}", rope[key])
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if head_dim := getattr(config, "head_dim", None):
        writer.add_key_length(head_dim)
        writer.add_value_length(head_dim)
    if writer.arch == "llama":
        writer.add_vocab_size(config.vocab_size)
        writer.add_rope_dimension_count(config.head_dim)


def add_tokenizer(writer: gguf.GGUFWriter, vocabulary: int) -> None:
    padding = [f"[PAD{id}]" for id in range(len(TOKENS), vocabulary)]
    kinds = gguf.TokenType
    types = [kinds.CONTROL if token in SPECIAL_TOKENS else kinds.NORMAL for token in TOKENS]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(TOKENS + padding)
    writer.add_token_types(types + [kinds.UNUSED] * len(padding))
    writer.add_token_merges([" ".join(pair) for pair in MERGES])
    writer.add_bos_token_id(BOS_ID)
    writer.add_eos_token_id(EOS_ID)
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHAT_TEMPLATE)


def gguf_names(model: Any) -> dict[str, torch.Tensor]:
    """The model's parameters, in transformers' layout, under the names that gguf-py gives them."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, model.config.num_hidden_layers)
    return {
        names.get_name(name, try_suffixes=(".weight", ".bias")): parameter.detach()
        for name, parameter in model.named_parameters()  # a tied matrix comes only once
    }


def _gguf_tensors(model: Any, architecture: str) -> dict[str, np.ndarray]:
    config, tensors = model.config, {}
    if config.rope_parameters["rope_type"] == "llama3":
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
        exponents = np.arange(0, config.head_dim, 2) / config.head_dim
        plain = config.rope_parameters["rope_theta"] ** -exponents
        tensors["rope_freqs.weight"] = (plain / scaled.numpy()).astype(np.float32)
    for name, parameter in gguf_names(model).items():
        values = parameter.float().numpy()
        if architecture == "llama" and (".attn_q." in name or ".attn_k." in name):
            # Within each head, row i goes next to row i + head_dim / 2.
            halves = np.arange(len(values)).reshape(-1, 2, config.head_dim // 2)
            values = values[np.stack([halves[:, 0], halves[:, 1]], axis=-1).ravel()]
        tensors[name] = values
    return tensors


def flip_a_bit(checkpoint: Any, name: str) -> None:
    """Change one tensor in its file, leaving the file's size and modification time as they were."""
    path, tensor = checkpoint.locate(name)
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(tensor.offset + tensor.size - 1)
        last = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([last ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def read_gguf(path):
    return parse_gguf(local_blob(path))


def encode_chat(tokenizer, messages):
    return tokenizer.encode(tokenizer.render_chat(messages), add_special=False)
