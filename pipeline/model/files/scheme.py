"""How a model is quantised, and which stored tensors together make one weight."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.errors import InputError
from pipeline.kernels.block_types import AFFINE_BITS

from .settings import Settings

# By the ending of the name of a weight's codes: the endings of the pieces that go with them.
_SIDES = {
    ".qweight": (".scales", ".qzeros", ".g_idx"),
    ".weight_packed": (
        ".weight_scale",
        ".weight_zero_point",
        ".weight_global_scale",
        ".weight_g_idx",
    ),
    ".weight": (".scale",),
    "": ("_scale_inv", "_scale", "_scale_2", "_zero_point", "_g_idx"),
}
_MLX_SIDES = {".weight": (".scales", ".biases")}
_PART_OF_A_TABLE = re.compile(r"(.*)\.shard_[0-9]+\.weight")
# These serve engines that also round activations or the cache, or repeat what the config says.
_NOT_USED = (
    *(".input_scale", ".input_scale_ub", ".activation_scale", "_proj_activation_scale"),
    *(".input_global_scale", ".input_zero_point", ".weight_shape"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale", ".output_scale"),
)
ASYMMETRIC = "compressed-tensors, asymmetric"  # the method, if all its integers have zero points
REORDERED = "columns that were reordered for quantising (act-order)"


@dataclass(frozen=True)
class Scheme:
    """A model's quantisation, where a weight is stored in several pieces."""

    method: str = ""  # empty if none is
    widths: tuple[int, ...] = ()  # the bits that packed integers may have
    block: tuple[int, int] | None = None  # the rows and columns that share a scale of FP8
    # By stored names: a weight's codes -> its scales, zero points and so on.
    sides: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def is_packed(self) -> bool:
        """Whether a weight's type shows only in all its pieces, and may differ between layers."""
        return self.method not in ("", "fp8")

    def with_sides(self, names: Collection[str]) -> "Scheme":
        """For a model of safetensors with these stored names."""
        table, sides = _MLX_SIDES if self.method == "mlx" else _SIDES, {}
        for name in names if self.method else ():
            stems = {end: name.removesuffix(end) for end in table if name.endswith(end)}
            wanted = [stem + side for end, stem in stems.items() for side in table[end]]
            if part := _PART_OF_A_TABLE.fullmatch(name):  # all of which share one scale
                wanted.append(f"{part[1]}.weight_scale")
            if found := tuple(side for side in wanted if side in names):
                sides[name] = found
        return replace(self, sides=sides)

    def with_spare_biases(self, unused: Collection[str]) -> "Scheme":
        """Some of GPTQ's tools write a bias of zeros for each product that has none."""
        sides = dict(self.sides)
        for name in sides if self.method.startswith("gptq") else ():
            if (bias := name.removesuffix(".qweight") + ".bias") in unused:
                sides[name] += (bias,)
        return replace(self, sides=sides)

    def weights_among(self, names: Iterable[str]) -> list[str]:
        """The names that are not those of scales and the like."""
        sides = {side for own in self.sides.values() for side in own}
        endings = _NOT_USED if self.method else ()
        return [name for name in names if name not in sides and not name.endswith(endings)]

    def plain_name(self, name: str) -> str:
        """What a weight would be called in a model of floats."""
        module, _, last = name.rpartition(".")
        return f"{module}.weight" if self.method and last in ("qweight", "weight_packed") else name


def read_scheme(settings: Settings, also: Collection[str]) -> Scheme:
    """config.json's quantisation. `also` names the schemes that the family reads by itself."""
    # MLX writes its own key, and may leave the scheme of the model that it began with.
    mlx = settings.get("quantization")
    is_mlx = _entry(mlx, "bits") is not None
    values = mlx if is_mlx else settings.get("quantization_config") or mlx
    if not values:
        return Scheme()
    values = values if isinstance(values, dict) else {}
    values = _dict(values.get("quantization")) | values  # as in ModelOpt's own file
    usual = (
        "mlx" if is_mlx or "bits" in values else "modelopt" if "quant_algo" in values else "unnamed"
    )
    method = str(values.get("quant_method", usual)).lower()
    if method in also:
        return Scheme()
    if method in ("fp8", "fbgemm_fp8"):
        return Scheme("fp8", block=_block(settings, values.get("weight_block_size")))
    if method == "mlx":
        return _mlx(settings, values)
    if method in ("gptq", "awq"):
        return _gptq_or_awq(settings, method, values)
    if method.startswith("modelopt"):
        return _modelopt(settings, values)
    if method == "compressed-tensors":
        return _compressed_tensors(settings, values)
    raise _refusal(settings, method)


def _mlx(settings: Settings, values: dict[str, Any]) -> Scheme:
    modules = [values, *(one for one in values.values() if isinstance(one, dict))]
    for mode in (one.get("mode", "affine") for one in modules):
        if mode not in ("affine", "mxfp4", "nvfp4"):
            raise _refusal(settings, f"mlx, {mode}")
    return Scheme("mlx", _widths(settings, "mlx", (one.get("bits", 4) for one in modules)))


def _gptq_or_awq(settings: Settings, method: str, values: dict[str, Any]) -> Scheme:
    layouts = {"gptq": "gptq", "gptq_v2": "gptq_v2"} if method == "gptq" else {"gemm": "awq"}
    given = values.get("checkpoint_format") or values.get("format")
    if method == "awq":
        given = "llm-awq" if values.get("backend") == "llm-awq" else values.get("version") or given
    layout = (
        "marlin" if values.get("is_marlin_format") else str(given or next(iter(layouts))).lower()
    )
    if layout not in layouts:
        raise _refusal(settings, f"{method}, {layout}")
    for key in filter(values.get, ("adapter", "rotation")):
        raise _refusal(settings, f"{method}, {key}")
    if (
        values.get("desc_act")
        and not values.get("static_groups")
        and values.get("group_size") != -1
    ):
        raise _refusal(settings, f"{method}, {REORDERED}")
    widths = [_entry(one, "bits") for one in _dict(values.get("dynamic")).values()]
    widths = [values.get("bits", 4), *filter(None, widths)]
    return Scheme(layouts[layout], _widths(settings, method, widths))


def _modelopt(settings: Settings, values: dict[str, Any]) -> Scheme:
    algorithm = values.get("quant_algo")
    if algorithm == "FP8":
        return Scheme("fp8")
    layers = [_entry(one, "quant_algo") for one in _dict(values.get("quantized_layers")).values()]
    for one in layers if algorithm == "MIXED_PRECISION" else [algorithm]:
        if one not in ("FP8", "NVFP4", "W4A16_NVFP4"):
            raise _refusal(settings, f"modelopt, {one}")
    return Scheme("modelopt")


def _compressed_tensors(settings: Settings, values: dict[str, Any]) -> Scheme:
    groups = _dict(values.get("config_groups")).values()
    kinds = [kind for group in groups if (kind := _dict(_entry(group, "weights")))]
    found = {f"{kind.get('type')}{kind.get('num_bits')}" for kind in kinds}
    blocks = [block for kind in kinds if (block := kind.get("block_structure"))]
    if values.get("transform_config"):
        found.add("transforms")
    if _entry(values.get("sparsity_config"), "format") not in (None, "dense"):
        found.add("sparse")
    if any(kind.get("actorder") in (True, "group", "dynamic") for kind in kinds):
        found.add(REORDERED)
    if any(block != blocks[0] for block in blocks):
        found.add("blocks of several sizes")
    if (unknown := found - {"float8", "float4", "int4", "int8"}) or not found:
        raise _refusal(
            settings, f"compressed-tensors, {' and '.join(sorted(unknown)) or 'no weights'}"
        )
    symmetry = {kind.get("symmetric") is not False for kind in kinds if kind.get("type") == "int"}
    return Scheme(
        "fp8"
        if found == {"float8"}
        else ASYMMETRIC
        if symmetry == {False}
        else "compressed-tensors",
        tuple(bits for bits in AFFINE_BITS if f"int{bits}" in found),
        _block(settings, blocks[0] if blocks else None),
    )


def _widths(settings: Settings, method: str, widths: Iterable[object]) -> tuple[int, ...]:
    found = []
    for bits in widths:
        if type(bits) is not int or bits not in AFFINE_BITS:
            raise _refusal(settings, f"{method}, {bits!r:.20} bits")
        found.append(bits)
    return tuple(dict.fromkeys(found))


def _block(settings: Settings, size: object) -> tuple[int, int] | None:
    match size:
        case None:
            return None
        case [int(rows), int(columns)] if 0 < min(rows, columns) <= max(rows, columns) < 2**31:
            return rows, columns
    raise settings.unsupported(f"FP8 blocks of size {size!r:.40}")


def _refusal(settings: Settings, what: str) -> InputError:
    return settings.unsupported(
        f"a quantization_config ({what:.100})",
        "Use another quantisation of it, such as a GGUF, or its float weights.",
    )


def _dict(values: object) -> dict[str, Any]:
    return values if isinstance(values, dict) else {}


def _entry(values: object, key: str) -> Any:
    return _dict(values).get(key)
