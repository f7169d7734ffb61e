"""The recurrent scans in torch, a tile of tokens at a time."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from pipeline.kernels.interface import Norm, ScanRun, ScanSpec, check_runs, pack_state, unpack_state

from .base import TorchBase, rms_norm
from .devices import to_device, to_host

SCAN_TILE = 64  # tokens


class _State(NamedTuple):
    memory: Tensor  # [heads, key_dim, value_dim]
    history: Tensor  # [taps - 1, channels]


class _ScanPool(NamedTuple):
    spec: ScanSpec
    ops: TorchBase

    def new(self) -> _State:
        spec = self.spec
        with self.ops.on_this_thread():
            return _State(
                spec.conv.new_zeros((spec.heads, spec.key_dim, spec.value_dim)),
                spec.conv.new_zeros((spec.taps - 1, spec.channels)),
            )

    def copy(self, state: _State) -> _State:
        with self.ops.on_this_thread():
            return _State(*(part.clone() for part in state))

    def dump(self, state: _State) -> bytes:
        with self.ops.on_this_thread():
            return pack_state(*map(to_host, state))

    def load(self, data: bytes) -> _State:
        parts = unpack_state(self.spec, data)
        with self.ops.on_this_thread():
            return _State(*(to_device(part, self.ops.device) for part in parts))


class TorchRecurrent(TorchBase):
    """The ops for recurrent layers in torch."""

    def scan_pool(self, spec: ScanSpec) -> _ScanPool:
        return _ScanPool(spec, self)

    def scan(self, rows: Tensor, spec: ScanSpec, plan: list[ScanRun]) -> Tensor:
        check_runs(plan, len(rows))
        mix = _mamba if spec.rule == "mamba" else _delta_net if spec.key_dim else _convolution
        size = SCAN_TILE // 4 if spec.rule == "kda" else SCAN_TILE  # its fades have another axis
        with self.on_this_thread():
            out = rows.new_empty((len(rows), spec.heads * spec.value_dim))
            row = 0
            for state, tokens in plan:
                for done in range(0, tokens, size):
                    tile = slice(row + done, row + min(done + size, tokens))
                    out[tile] = mix(rows[tile], spec, state)
                row += tokens
            return out


def _delta_net(rows: Tensor, spec: ScanSpec, state: _State) -> Tensor:
    keys, values = spec.key_heads * spec.key_dim, spec.heads * spec.value_dim
    assert spec.step_bias is not None
    assert spec.rate is not None
    x, gate, beta, dt = torch.split(rows, [spec.channels, values, spec.heads, spec.steps], 1)
    q, k, v = torch.split(silu(_convolve(x, spec, state.history)), [keys, keys, values], 1)
    q, k = _unit(_shared(q, spec)) * spec.key_dim**-0.5, _unit(_shared(k, spec))
    beta, dt = _by_head(beta.sigmoid(), spec), _by_head(dt + spec.step_bias, spec)
    rate = spec.rate[:, None, None]
    logs = spec.least_log * (-rate * dt).sigmoid() if spec.least_log else softplus(dt) * rate
    kept, fades = _fading(logs)
    u = beta * (_by_head(v, spec) - (kept * k) @ state.memory)
    if len(rows) > 1:  # a token's key also recalls what the tile's earlier tokens wrote
        recalled = (beta * _faded_products(k, k, fades)).tril(-1)
        u = torch.linalg.solve_triangular(recalled, u, upper=False, unitriangular=True)
    y = _read_and_write(state.memory, q, k, u, kept, fades)
    return rms_norm(y, spec.norm).flatten(1) * (gate.sigmoid() if spec.sigmoid_gate else silu(gate))


def _mamba(rows: Tensor, spec: ScanSpec, state: _State) -> Tensor:
    keys, values = spec.key_heads * spec.key_dim, spec.heads * spec.value_dim
    assert spec.step_bias is not None
    assert spec.rate is not None
    assert spec.skip is not None
    gate, x, dt = torch.split(rows, [values, spec.channels, spec.heads], 1)
    v, k, q = torch.split(silu(_convolve(x, spec, state.history)), [values, keys, keys], 1)
    step = softplus(dt + spec.step_bias)
    kept, fades = _fading(_by_head(step * spec.rate, spec))
    u = _by_head(step, spec) * _by_head(v, spec)
    y = _read_and_write(state.memory, _shared(q, spec), _shared(k, spec), u, kept, fades)
    gated: Tensor = (y + spec.skip[:, None] * v.reshape(y.shape)).flatten(1) * silu(gate)
    if not spec.norm:
        return gated
    norm = Norm(spec.norm.weight.view(spec.key_heads, -1), spec.norm.eps)
    return rms_norm(gated.view(len(rows), spec.key_heads, -1), norm).flatten(1)


def _convolution(rows: Tensor, spec: ScanSpec, state: _State) -> Tensor:
    if spec.rule == "silu_conv":
        return silu(_convolve(rows, spec, state.history))
    b, c, x = rows.chunk(3, dim=1)
    return c * _convolve(b * x, spec, state.history)


def _convolve(x: Tensor, spec: ScanSpec, history: Tensor) -> Tensor:
    inputs = torch.cat([history, x])
    history.copy_(inputs[len(x) :])
    y: Tensor = (inputs.unfold(0, spec.taps, 1) * spec.conv.T).sum(-1)
    return y if spec.conv_bias is None else y + spec.conv_bias


def _by_head(x: Tensor, spec: ScanSpec) -> Tensor:
    """`[heads, tokens, width]`"""
    return x.reshape(len(x), spec.heads, -1).transpose(0, 1)


def _shared(x: Tensor, spec: ScanSpec) -> Tensor:
    """Queries or keys, repeated for the heads that share them."""
    x = x.reshape(len(x), spec.key_heads, -1)
    return _by_head(torch.stack([x] * (spec.heads // spec.key_heads), 1 if spec.tiled else 2), spec)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _fading(logs: Tensor) -> tuple[Tensor, Tensor]:
    """What is left at token t of the old memory, `[heads, t, rows]`, and of token s,
    `[heads, rows, t, s]`. There is one row if all fade alike.

    Each span is summed by itself: a difference of running sums would lose the small terms.
    """
    between = logs.mT.unsqueeze(3).expand(-1, -1, -1, logs.shape[1]).tril(-1).cumsum(2)
    return logs.cumsum(1).exp(), between.exp().tril()


def _faded_products(q: Tensor, k: Tensor, fades: Tensor) -> Tensor:
    if fades.shape[1] == 1:
        return fades[:, 0] * (q @ k.mT)
    return (q.mT.unsqueeze(3) * fades * k.mT.unsqueeze(2)).sum(1)


def _read_and_write(
    memory: Tensor, q: Tensor, k: Tensor, u: Tensor, kept: Tensor, fades: Tensor
) -> Tensor:
    """Returns y as `[tokens, heads, value_dim]`."""
    y = (kept * q) @ memory + _faded_products(q, k, fades) @ u
    memory.mul_(kept[:, -1:].mT).add_((k.mT * fades[:, :, -1]) @ u)
    return y.transpose(0, 1)
