"""The options of the wire."""

from dataclasses import dataclass

from pipeline.comm.codecs.datatypes import normal_form
from pipeline.options import Params, number, one_of, option


# fmt: off
@dataclass(frozen=True, kw_only=True)
class CommParams(Params):
    """How a rank codes the activations that it sends."""

    datatype: str = option(
        "f32", normal_form, "TYPE",
        "what the ranks send: a datatype that --help lists, or one for each link, as in "
        "rot4/f16/f32", "wire")
    sparse_percentage: float = option(
        50, number(1, 100), "P",
        "the share of each token's values that the sparse types KEEP, 1 to 100", "wire")
    compress: str = option(
        "none", one_of("none", "lz4"), "none|lz4", "compress each tensor that shrinks", "wire")

    @classmethod
    def _prefix(cls) -> str:
        return "comm_"
# fmt: on
