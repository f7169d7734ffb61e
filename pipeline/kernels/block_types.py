"""The types that a matrix of weights may have, and how a row of each is laid out.

Most are GGUF's, whose rows are blocks end to end. The others are what the pieces of a quantised
safetensors weight become when a row of each is put side by side. No value changes on the way:

    INT4_G64_F16      codes, then a scale for each 64.     weight = scale * (code - 8)
    INT4_G64_F16_Z    those, then a byte for each 64.      weight = scale * (code - zero)
    INT4_G64_F16_B    or a second float for each 64.       weight = scale * code + bias
    NVFP4_S           codes, an E4M3 scale for each 16, and the float32 that scales the whole row

Their codes are in the order of the columns, and a byte's low half comes first.
"""

from itertools import product
from typing import NamedTuple

from gguf.constants import GGML_QUANT_SIZES


class Block(NamedTuple):
    """The columns that a row is a multiple of, and the bytes that they take."""

    columns: int
    bytes: int
    extra: int = 0  # bytes, once in a row

    def row_bytes(self, columns: int) -> int:
        return columns // self.columns * self.bytes + self.extra


class Affine(NamedTuple):
    """Evenly spaced integers, with a scale for each group of columns."""

    bits: int
    group: int
    scale: str  # one of FLOAT_TYPES
    offset: str  # "Z" for zero points, "B" for biases, or "" if the middle code stands for 0

    @property
    def name(self) -> str:
        return f"INT{self.bits}_G{self.group}_{self.scale}_{self.offset}".rstrip("_")

    @property
    def block(self) -> Block:
        scale = 4 if self.scale == "F32" else 2
        offset = {"": 0, "Z": 1, "B": scale}[self.offset]
        return Block(self.group, self.group * self.bits // 8 + scale + offset)


FLOAT_TYPES = ("F32", "F16", "BF16")
AFFINE_BITS, AFFINE_GROUPS = (4, 8), (32, 64, 128)
AFFINE_TYPES = {
    kind.name: kind
    for kind in map(Affine._make, product(AFFINE_BITS, AFFINE_GROUPS, FLOAT_TYPES, ("", "Z", "B")))
}
GGUF_WEIGHT_TYPES = (
    *FLOAT_TYPES,
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
    *("Q1_0", "Q2_0", "TQ1_0", "TQ2_0"),
)
WEIGHT_TYPES = (*GGUF_WEIGHT_TYPES, "NVFP4_S", *AFFINE_TYPES)
# For checks and benchmarks. The affine types share their code, and a few take all its paths.
SAMPLE_TYPES = (
    *GGUF_WEIGHT_TYPES,
    *("NVFP4_S", "INT4_G32_BF16", "INT4_G64_BF16_B", "INT4_G128_F16_Z", "INT8_G64_F32_B"),
)

# By the number that a GGUF file gives. Older releases of gguf-py lack the last three.
GGUF_TYPES = {kind.value: kind.name for kind in GGML_QUANT_SIZES}
GGUF_TYPES |= {40: "NVFP4", 41: "Q1_0", 42: "Q2_0"}
# Also of the GGUF types that cannot be multiplied by.
BLOCKS = {
    **{kind.name: Block(*sizes) for kind, sizes in GGML_QUANT_SIZES.items()},
    "NVFP4": Block(64, 36),
    "Q1_0": Block(128, 18),
    "Q2_0": Block(64, 18),
    **{name: kind.block for name, kind in AFFINE_TYPES.items()},
    "NVFP4_S": Block(32, 18, 4),
}
