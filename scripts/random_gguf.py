#!/usr/bin/env python3
"""Write a GGUF of random weights with a real model's layer shapes, for measuring speed.

The blocks are made directly: random codes under scales that centre each matrix on zero and give it
a deviation of 1 / sqrt(columns), so activations keep their size from layer to layer.
"""

import argparse
import itertools
import math
import string
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, TypeAlias

import gguf
import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from pipeline.kernels.block_types import GGUF_WEIGHT_TYPES
from pipeline.kernels.random_weights import random_matrix

F32, Q4_K, Q6_K = GGMLQuantizationType.F32, GGMLQuantizationType.Q4_K, GGMLQuantizationType.Q6_K
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
MIN_VOCABULARY = 512
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message['role'] + ': ' + message['content'] + '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


Tensors: TypeAlias = Iterator[tuple[str, GGMLQuantizationType, tuple[int, ...]]]


@dataclass(frozen=True)
class Shape:
    """The sizes and tensors of a dense model. The defaults are Llama-3-8B's layers."""

    architecture: ClassVar[str] = "llama"
    layers: int = 4
    vocabulary: int = 32000
    hidden: int = 4096
    feed_forward: int = 14336
    heads: int = 32
    kv_heads: int = 8

    def layer(self, index: int, sensitive: GGMLQuantizationType) -> Tensors:
        hidden, kv = self.hidden, self.hidden // self.heads * self.kv_heads
        yield "attn_norm.weight", F32, (hidden,)
        yield "attn_q.weight", Q4_K, (hidden, hidden)
        yield "attn_k.weight", Q4_K, (kv, hidden)
        yield "attn_v.weight", sensitive, (kv, hidden)
        yield "attn_output.weight", Q4_K, (hidden, hidden)
        yield "ffn_norm.weight", F32, (hidden,)
        yield "ffn_gate.weight", Q4_K, (self.feed_forward, hidden)
        yield "ffn_up.weight", Q4_K, (self.feed_forward, hidden)
        yield "ffn_down.weight", sensitive, (hidden, self.feed_forward)

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_feed_forward_length(self.feed_forward)
        writer.add_rope_dimension_count(self.hidden // self.heads)
        writer.add_rope_freq_base(500000.0)
        writer.add_layer_norm_rms_eps(1e-5)


@dataclass(frozen=True)
class HybridShape(Shape):
    """Qwen3.5-35B-A3B's sizes: three delta nets to one layer of attention, all with experts."""

    architecture: ClassVar[str] = "qwen35moe"
    hidden: int = 2048
    feed_forward: int = 512  # of each expert, and of the shared one
    heads: int = 16
    kv_heads: int = 2
    head_dim: int = 256
    experts: int = 256
    experts_used: int = 8
    key_heads: int = 16
    value_heads: int = 32
    state_dim: int = 128

    def layer(self, index: int, sensitive: GGMLQuantizationType) -> Tensors:
        hidden, inner = self.hidden, self.feed_forward
        yield "attn_norm.weight", F32, (hidden,)
        yield from self._attention(sensitive) if index % 4 == 3 else self._delta_net(sensitive)
        yield "post_attention_norm.weight", F32, (hidden,)
        yield "ffn_gate_inp.weight", F32, (self.experts, hidden)
        yield "ffn_gate_inp_shexp.weight", F32, (hidden,)
        for suffix, stack in ("exps", (self.experts,)), ("shexp", ()):
            yield f"ffn_gate_{suffix}.weight", Q4_K, (*stack, inner, hidden)
            yield f"ffn_up_{suffix}.weight", Q4_K, (*stack, inner, hidden)
            yield f"ffn_down_{suffix}.weight", sensitive, (*stack, hidden, inner)

    def _attention(self, sensitive: GGMLQuantizationType) -> Tensors:
        hidden, dim = self.hidden, self.head_dim
        yield "attn_q.weight", Q4_K, (2 * self.heads * dim, hidden)  # each head, then its gate
        yield "attn_k.weight", Q4_K, (self.kv_heads * dim, hidden)
        yield "attn_v.weight", sensitive, (self.kv_heads * dim, hidden)
        yield "attn_q_norm.weight", F32, (dim,)
        yield "attn_k_norm.weight", F32, (dim,)
        yield "attn_output.weight", Q4_K, (hidden, self.heads * dim)

    def _delta_net(self, sensitive: GGMLQuantizationType) -> Tensors:
        hidden, heads, values = self.hidden, self.value_heads, self.value_heads * self.state_dim
        channels = 2 * self.key_heads * self.state_dim + values
        yield "attn_qkv.weight", sensitive, (channels, hidden)
        yield "attn_gate.weight", Q4_K, (values, hidden)
        yield "ssm_beta.weight", Q4_K, (heads, hidden)
        yield "ssm_alpha.weight", Q4_K, (heads, hidden)
        yield "ssm_conv1d.weight", F32, (channels, 4)
        yield "ssm_dt.bias", F32, (heads,)
        yield "ssm_a", F32, (heads,)
        yield "ssm_norm.weight", F32, (self.state_dim,)
        yield "ssm_out.weight", Q4_K, (hidden, values)

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_key_length(self.head_dim)
        writer.add_value_length(self.head_dim)
        writer.add_rope_dimension_count(self.head_dim // 4)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_rope_freq_base(1e7)
        writer.add_layer_norm_rms_eps(1e-6)
        writer.add_expert_count(self.experts)
        writer.add_expert_used_count(self.experts_used)
        writer.add_expert_feed_forward_length(self.feed_forward)
        writer.add_expert_shared_feed_forward_length(self.feed_forward)
        writer.add_full_attention_interval(4)
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_state_size(self.state_dim)
        writer.add_ssm_group_count(self.key_heads)
        writer.add_ssm_time_step_rank(self.value_heads)
        writer.add_ssm_inner_size(self.value_heads * self.state_dim)


SHAPES = {"llama-3-8b": Shape, "qwen3.5-35b-a3b": HybridShape}


def write_model(path: Path, shape: Shape, seed: int = 0, layers_type: str | None = None) -> None:
    """One tensor is in memory at a time. With no `layers_type`, the mix is Q4_K_M."""
    writer = gguf.GGUFWriter(path, shape.architecture)
    _add_config(writer, shape)
    _add_tokenizer(writer, shape.vocabulary)
    tensors = list(_tensors(shape, layers_type))
    for name, kind, dimensions in tensors:
        block, block_bytes = GGML_QUANT_SIZES[kind]
        size = math.prod(dimensions) // block * block_bytes
        writer.add_tensor_info(name, dimensions, np.dtype(np.float32), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(seed)
    for name, kind, dimensions in tensors:
        if kind == F32:
            writer.write_tensor_data(_random_floats(random, name, dimensions).astype(np.float32))
        else:
            rows = math.prod(dimensions[:-1])
            writer.write_tensor_data(_random_blocks(random, kind, rows, dimensions[-1]))
    writer.close()


def _tensors(shape: Shape, layers_type: str | None) -> Tensors:
    yield "token_embd.weight", Q4_K, (shape.vocabulary, shape.hidden)
    for layer in range(shape.layers):
        sensitive = Q6_K if _gets_more_bits(layer, shape.layers) else Q4_K
        for name, kind, dimensions in shape.layer(layer, sensitive):
            retyped = GGMLQuantizationType[layers_type] if layers_type and kind != F32 else kind
            yield f"blk.{layer}.{name}", retyped, dimensions
    yield "output_norm.weight", F32, (shape.hidden,)
    yield "output.weight", Q6_K, (shape.vocabulary, shape.hidden)


def _gets_more_bits(layer: int, layers: int) -> bool:
    """Q4_K_M favours the first and last eighth of the layers, and every third one between."""
    between = range(layers // 8, 7 * layers // 8)
    return layer not in between or layer in between[2::3]


def _random_floats(
    random: np.random.Generator, name: str, dimensions: tuple[int, ...]
) -> NDArray[np.float64]:
    if name.endswith("norm.weight"):
        return random.normal(1, 0.1, dimensions)
    if name.endswith("ssm_a"):  # heads that remember from one token to hundreds
        return -np.exp(random.uniform(-6, 0, dimensions))
    # Small taps keep silu nearly linear. Its mean would be common to all tokens, and send them all
    # to the same experts.
    size = 0.05 if "conv1d" in name else 1
    return random.normal(0, size * dimensions[-1] ** -0.5, dimensions)


def _random_blocks(
    random: np.random.Generator, kind: GGMLQuantizationType, rows: int, columns: int
) -> NDArray[np.uint8]:
    if kind not in (Q4_K, Q6_K):
        seed = int(random.integers(1 << 32))
        return random_matrix(kind.name, rows, columns, seed, columns**-0.5).read(0, rows)
    block, block_bytes = GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (rows * columns // block, block_bytes), np.uint8)
    if kind == Q4_K:
        # d, dmin, 12 bytes of 6-bit scales and mins, codes; a value is d scale code - dmin min.
        # With each min equal to its scale, dmin = 7.5 d centres the codes 0 to 15.
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
        step = 1 / (36.5 * 4.61 * columns**0.5)  # the RMS of a scale, and of a centred code
        blocks[:, :4] = np.array([step, 7.5 * step], np.float16).view(np.uint8)
    else:
        # Codes, 16 signed 8-bit scales, d; a value is d scale (code - 32).
        step = 1 / (73.9 * 18.5 * columns**0.5)
        blocks[:, -2:] = np.array([step], np.float16).view(np.uint8)
    return blocks


def _add_config(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_name(f"Random weights, {shape.layers} layers")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(shape.layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    shape.describe(writer)
    writer.add_vocab_size(shape.vocabulary)


def _add_tokenizer(writer: gguf.GGUFWriter, vocabulary: int) -> None:
    """SentencePiece: every byte, then the shortest strings of letters and the word mark."""
    kinds = gguf.TokenType
    tokens = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256))]
    types = [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL] + [kinds.BYTE] * 256
    pieces = (
        first + "".join(rest)
        for length in itertools.count()
        for first in "▁" + string.ascii_lowercase
        for rest in itertools.product(string.ascii_lowercase, repeat=length)
    )
    tokens += itertools.islice(pieces, vocabulary - len(tokens))
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types(types + [kinds.NORMAL] * (vocabulary - len(types)))
    writer.add_token_scores([-float(token) for token in range(vocabulary)])
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(True)
    writer.add_chat_template(CHAT_TEMPLATE)


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Write a GGUF of random weights with a real model's layer shapes.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("path", type=Path, help="the file to write")
    parser.add_argument("--like", choices=SHAPES, default="llama-3-8b", help="whose shapes")
    parser.add_argument("--layers", type=int, default=Shape.layers, help="they have 32 and 40")
    parser.add_argument(
        "--vocabulary", type=int, default=Shape.vocabulary, help="they have 128256 and 248320"
    )
    types = [kind for kind in GGUF_WEIGHT_TYPES if kind in GGMLQuantizationType.__members__]
    parser.add_argument("--type", choices=types, help="of all layers, in place of Q4_K_M")
    parser.add_argument("--seed", type=int, default=0, help="of the weights")
    parser.add_argument("--experts", type=int, help="in each layer, if not the model's own number")
    parser.add_argument("--expert-width", type=int, help="a multiple of 256, if not the model's")
    args = parser.parse_args()
    if args.layers < 1 or args.vocabulary < MIN_VOCABULARY or args.seed < 0:
        parser.error(f"the least values are --layers 1, --vocabulary {MIN_VOCABULARY}, --seed 0")
    shape = SHAPES[args.like](args.layers, args.vocabulary)
    if (args.experts, args.expert_width) != (None, None):
        if not isinstance(shape, HybridShape):
            parser.error(f"{args.like} has no experts")
        experts = shape.experts if args.experts is None else args.experts
        width = shape.feed_forward if args.expert_width is None else args.expert_width
        if experts < shape.experts_used or width < 256 or width % 256:
            parser.error(
                f"give {shape.experts_used} experts or more, and a multiple of 256 as width"
            )
        shape = replace(shape, experts=experts, feed_forward=width)
    try:
        write_model(args.path, shape, args.seed, args.type)
    except OSError as error:
        parser.error(f"cannot write {args.path}: {error.strerror}")


if __name__ == "__main__":
    main()
