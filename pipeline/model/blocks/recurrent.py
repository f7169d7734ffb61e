"""The mixers that keep a state of fixed size for each sequence."""

from pipeline.kernels.interface import Array, Matrix, Norm, ScanSpec
from pipeline.model.config.recurrent import (
    DeltaNetConfig,
    KdaConfig,
    RecurrentConfig,
    ShortConvConfig,
)
from pipeline.model.loader import Loader
from pipeline.model.state.layer import LayerState, RecurrentState

from .base import Mixer, Output, StepValues, load_mixer, own_config


class Scan(Mixer):
    """One product, and then a scan over its rows."""

    def __init__(self, load: Loader, layer: int, inputs: dict[str, int], spec: ScanSpec) -> None:
        """`inputs` has the rows of each matrix in the product."""
        ops, at, hidden = load.ops, f"blk.{layer}.", load.config.hidden
        self._ops, self._state, self._hidden = ops, (layer, 0), hidden
        self._norm = load.optional_norm(f"{at}attn_norm.weight", hidden)
        self._inputs = tuple(load.matrix(f"{at}{n}.weight", inputs[n], hidden) for n in inputs)
        self._input_bias = load.bias({f"{at}{name}.bias": inputs[name] for name in inputs})
        self.spec, self.pool = spec, ops.scan_pool(spec)
        ops.prepare(self._inputs)

    def new_states(self) -> list[LayerState]:
        return [RecurrentState(self._ops, self.pool, self._hidden, self.project)]

    def project(self, x: Array) -> Array:
        """The rows that the scan takes. Leaves `x` as it is."""
        return self._ops.linear(x, self._inputs, self._norm, self._input_bias)

    def mix(self, x: Array, step: StepValues) -> Array:
        step.log(self._state, x)
        return self._ops.scan(self.project(x), self.spec, step.plans[self._state])


class Kda(Scan):
    """The gate and dt each take two products."""

    def __init__(self, config: KdaConfig, load: Loader, layer: int, cache_type: str) -> None:
        at, own, shapes = (
            f"blk.{layer}.",
            own_config(load, config),
            config.tensors(load.config.hidden),
        )
        spec = ScanSpec(
            *("kda", own.heads, own.heads, config.key_dim, config.value_dim, config.taps, False),
            conv=load.ops.upload(load.floats(f"{at}ssm_conv1d.weight").T),
            conv_bias=None,
            step_bias=load.array(f"{at}ssm_dt.bias"),
            rate=load.array(f"{at}ssm_a"),
            skip=None,
            norm=load.norm(f"{at}ssm_norm.weight", config.value_dim),
            sigmoid_gate=True,
            least_log=-config.lower_bound,
        )
        super().__init__(
            load, layer, {f"attn_{n}": shapes[f"attn_{n}.weight"][0] for n in "qkv"}, spec
        )

        def matrix(name: str) -> Matrix:
            rows, columns = shapes[f"ssm_{name}.weight"]
            return load.matrix(f"{at}ssm_{name}.weight", rows, columns)

        self._short = tuple(map(matrix, ("g_a", "f_a", "beta")))
        self._gate, self._dt = (matrix("g_b"),), (matrix("f_b"),)
        self.output = Output(load, config, f"{at}attn_output", config.values)
        load.ops.prepare(self._short, self._gate, self._dt)

    def project(self, x: Array) -> Array:
        ops, dim = self._ops, self.spec.key_dim
        short = ops.linear(x, self._short, self._norm)
        gate = ops.linear(ops.columns(short, 0, dim), self._gate)
        dt = ops.linear(ops.columns(short, dim, 2 * dim), self._dt)
        return ops.join(super().project(x), gate, ops.columns(short, 2 * dim, short.shape[1]), dt)


load_mixer.register(KdaConfig, Kda)


@load_mixer.register
def load_scan(config: RecurrentConfig, load: Loader, layer: int, cache_type: str) -> Mixer:
    """A gated delta net, or Mamba-2."""
    ops, at = load.ops, f"blk.{layer}."
    shapes, delta = config.tensors(load.config.hidden), isinstance(config, DeltaNetConfig)

    def optional(name: str) -> Array | None:
        return load.array(at + name) if name in shapes else None

    norm = Norm(ops.upload(load.floats(f"{at}ssm_norm.weight").ravel()), load.config.norm_eps)
    later = norm if (own := load.slice(config)) and own.norms_later else None
    spec = ScanSpec(
        rule="delta" if delta else "mamba",
        heads=own_config(load, config).heads,
        key_heads=own_config(load, config).key_heads,
        key_dim=config.key_dim,
        value_dim=config.value_dim,
        taps=config.taps,
        tiled=isinstance(config, DeltaNetConfig) and config.tiled,
        conv=ops.upload(load.floats(f"{at}ssm_conv1d.weight").T),
        conv_bias=optional("ssm_conv1d.bias"),
        step_bias=load.array(f"{at}ssm_dt.bias"),
        rate=load.array(f"{at}ssm_a"),
        skip=optional("ssm_d"),
        norm=None if later else norm,
        sigmoid_gate=isinstance(config, DeltaNetConfig) and config.sigmoid_gate,
    )
    names = ["attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"] if delta else ["ssm_in"]
    mixer = Scan(load, layer, {name: shapes[f"{name}.weight"][0] for name in names}, spec)
    scale = config.residual_scale
    mixer.output = Output(load, config, f"{at}ssm_out", config.values, scale, norm=later)
    return mixer


@load_mixer.register
def _short_conv(config: ShortConvConfig, load: Loader, layer: int, cache_type: str) -> Mixer:
    at, channels = f"blk.{layer}.shortconv.", config.channels
    conv = load.ops.upload(load.floats(f"{at}conv.weight").T)
    bias = load.array(f"{at}conv.bias") if config.bias else None
    spec = ScanSpec(
        "conv", 1, 1, 0, channels, config.taps, False, conv, bias, None, None, None, None
    )
    mixer = Scan(load, layer, {"shortconv.in_proj": 3 * channels}, spec)
    mixer.output = Output(load, config, f"{at}out_proj", channels)
    return mixer
