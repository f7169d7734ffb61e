#!/usr/bin/env python3
"""Write a Q4_K_M GGUF of random weights with Llama-3-8B's layer shapes, for measuring speed.

The blocks are made directly: random codes under scales that centre each matrix on zero and give it
a deviation of 1 / sqrt(columns), so activations keep their size from layer to layer.
"""

import argparse
import itertools
import string
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

F32, Q4_K, Q6_K = GGMLQuantizationType.F32, GGMLQuantizationType.Q4_K, GGMLQuantizationType.Q6_K
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
MIN_VOCABULARY = 512
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message['role'] + ': ' + message['content'] + '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


@dataclass(frozen=True)
class Shape:
    layers: int = 4
    vocabulary: int = 32000
    hidden: int = 4096
    feed_forward: int = 14336
    heads: int = 32
    kv_heads: int = 8


def write_model(path: Path, shape: Shape, seed: int = 0) -> None:
    """One tensor is in memory at a time."""
    writer = gguf.GGUFWriter(path, "llama")
    _add_config(writer, shape)
    _add_tokenizer(writer, shape.vocabulary)
    tensors = list(_tensors(shape))
    for name, kind, dimensions in tensors:
        block, block_bytes = GGML_QUANT_SIZES[kind]
        size = int(np.prod(dimensions)) // block * block_bytes
        writer.add_tensor_info(name, dimensions, np.dtype(np.float32), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(seed)
    for _, kind, dimensions in tensors:
        if kind == F32:
            writer.write_tensor_data(random.normal(1, 0.1, dimensions).astype(np.float32))
        else:
            writer.write_tensor_data(_random_blocks(random, kind, *dimensions))
    writer.close()


def _tensors(shape: Shape) -> Iterator[tuple[str, GGMLQuantizationType, tuple[int, ...]]]:
    hidden, kv = shape.hidden, shape.hidden // shape.heads * shape.kv_heads
    yield "token_embd.weight", Q4_K, (shape.vocabulary, hidden)
    for layer in range(shape.layers):
        sensitive = Q6_K if _gets_more_bits(layer, shape.layers) else Q4_K
        for name, kind, dimensions in (
            ("attn_norm", F32, (hidden,)),
            ("attn_q", Q4_K, (hidden, hidden)),
            ("attn_k", Q4_K, (kv, hidden)),
            ("attn_v", sensitive, (kv, hidden)),
            ("attn_output", Q4_K, (hidden, hidden)),
            ("ffn_norm", F32, (hidden,)),
            ("ffn_gate", Q4_K, (shape.feed_forward, hidden)),
            ("ffn_up", Q4_K, (shape.feed_forward, hidden)),
            ("ffn_down", sensitive, (hidden, shape.feed_forward)),
        ):
            yield f"blk.{layer}.{name}.weight", kind, dimensions
    yield "output_norm.weight", F32, (hidden,)
    yield "output.weight", Q6_K, (shape.vocabulary, hidden)


def _gets_more_bits(layer: int, layers: int) -> bool:
    """Q4_K_M favours the first and last eighth of the layers, and every third one between."""
    between = range(layers // 8, 7 * layers // 8)
    return layer not in between or layer in between[2::3]


def _random_blocks(
    random: np.random.Generator, kind: GGMLQuantizationType, rows: int, columns: int
) -> NDArray[np.uint8]:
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
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_rope_dimension_count(shape.hidden // shape.heads)
    writer.add_rope_freq_base(500000.0)
    writer.add_layer_norm_rms_eps(1e-5)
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
        description="Write a Q4_K_M GGUF of random weights with Llama-3-8B's layer shapes.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("path", type=Path, help="the file to write")
    parser.add_argument("--layers", type=int, default=Shape.layers, help="Llama-3-8B has 32")
    parser.add_argument(
        "--vocabulary", type=int, default=Shape.vocabulary, help="Llama-3-8B has 128256"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the weights")
    args = parser.parse_args()
    if args.layers < 1 or args.vocabulary < MIN_VOCABULARY or args.seed < 0:
        parser.error(f"the least values are --layers 1, --vocabulary {MIN_VOCABULARY}, --seed 0")
    try:
        write_model(args.path, Shape(args.layers, args.vocabulary), args.seed)
    except OSError as error:
        parser.error(f"cannot write {args.path}: {error.strerror}")


if __name__ == "__main__":
    main()
