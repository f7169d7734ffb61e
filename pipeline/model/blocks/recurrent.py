"""A gated delta net or Mamba-2: a product, a scan, and a product."""

from pipeline.kernels.interface import Array, Norm, Plan, Rows
from pipeline.kernels.interface.recurrent import ScanSpec
from pipeline.model.config.recurrent import DeltaNetConfig, RecurrentConfig
from pipeline.model.loader import Loader

_GATES = "ssm_beta", "ssm_alpha"  # small, and an error in them lasts: they keep 8 bits


class Recurrent:
    """A layer's recurrent mixer, which keeps a state of fixed size for each sequence."""

    rope = None

    def __init__(self, load: Loader, layer: int, config: RecurrentConfig) -> None:
        ops, at, hidden = load.ops, f"blk.{layer}.", load.config.hidden
        shapes, delta = config.tensors(hidden), isinstance(config, DeltaNetConfig)

        def optional(name: str) -> Array | None:
            return load.array(at + name) if name in shapes else None

        self._ops = ops
        self._norm = load.norm(f"{at}attn_norm.weight", hidden)
        self._inputs = tuple(
            load.matrix(f"{at}{name}.weight", shapes[f"{name}.weight"][0], hidden, name in _GATES)
            for name in (["attn_qkv", "attn_gate", *_GATES] if delta else ["ssm_in"])
        )
        self._output = (load.matrix(f"{at}ssm_out.weight", hidden, config.values),)
        self._input_bias, self._output_bias = optional("ssm_in.bias"), optional("ssm_out.bias")
        self._scale = config.residual_scale
        self.spec = ScanSpec(
            rule="delta" if delta else "mamba",
            heads=config.heads,
            key_heads=config.key_heads,
            key_dim=config.key_dim,
            value_dim=config.value_dim,
            taps=config.taps,
            tiled=isinstance(config, DeltaNetConfig) and config.tiled,
            conv=ops.upload(load.checkpoint.floats(f"{at}ssm_conv1d.weight").T),
            conv_bias=optional("ssm_conv1d.bias"),
            step_bias=load.array(f"{at}ssm_dt.bias"),
            rate=load.array(f"{at}ssm_a"),
            skip=optional("ssm_d"),
            norm=Norm(
                ops.upload(load.checkpoint.floats(f"{at}ssm_norm.weight").ravel()),
                load.config.norm_eps,
            ),
        )
        self.pool = ops.scan_pool(self.spec)
        ops.prepare(self._inputs, self._output)

    def project(self, x: Array) -> Array:
        """The rows that the scan takes. Leaves `x` as it is."""
        return self._ops.linear(x, self._inputs, self._norm, self._input_bias)

    def forward(self, x: Array, rotation: Array | None, plan: Plan, keep: Rows | None) -> Array:
        """Every row advances its sequence's state. With `keep`, only those rows go on."""
        ops = self._ops
        mixed = ops.scan(self.project(x), self.spec, plan)
        if keep is not None:
            mixed, x = ops.select(mixed, keep), ops.select(x, keep)
        return ops.linear(mixed, self._output, None, self._output_bias, x, scale=self._scale)
