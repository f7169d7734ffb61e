"""Arrays and products on one torch device. Activations are float32 tensors on that device."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from pipeline.errors import InputError
from pipeline.kernels.interface import (
    Activation,
    Bytes,
    Floats,
    Mlp,
    Norm,
    Ops,
    Rule,
    StoredMatrix,
    StreamMixing,
    check_columns,
    check_heads,
    check_mixing,
    check_rule,
)

from .devices import find_device, row_index, to_device, to_host
from .matrices import Tables, TorchMatrix, bytes_for, parts_of


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    weight: Tensor = norm.weight
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.eps) * weight


def turned(x: Tensor, start: int, cos: Tensor, sin: Tensor) -> Tensor:
    stop = start + 2 * cos.shape[-1]
    a, b = x[..., start:stop].chunk(2, dim=-1)
    return torch.cat([x[..., :start], a * cos - b * sin, a * sin + b * cos, x[..., stop:]], dim=-1)


def activate(activation: Activation, gate: Tensor | None, up: Tensor) -> Tensor:
    if gate is None:
        return up.relu().square()
    if activation.kind.startswith("clamped"):
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    if activation.kind == "clamped":
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    if activation.kind == "gelu":
        return gelu(gate) * up
    return (gelu(gate, approximate="tanh") if activation.kind == "gelu_tanh" else silu(gate)) * up


def _added(y: Tensor, scale: float, add_to: Tensor | None) -> Tensor:
    if scale != 1:
        y *= scale
    if add_to is not None:
        y += add_to
    return y


class TorchBase(Ops):
    """The ops on arrays and weights in torch, on `cpu`, `cuda`, `cuda:N` or `mps`.

    With `threads` None, torch's own count stands. No op changes its arguments, apart from state.
    """

    backend = "torch"
    fill_rows = 16
    chunk_tokens = 512

    def __init__(self, device: str = "cpu", threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise InputError(f"the number of threads must be at least 1, not {threads}")
        self.device, self._threads = find_device(device), threads
        self.isa = str(self.device)
        # Matrices are filled from other threads, and MPS cannot take work from two at once.
        self._turn = threading.RLock() if self.device.type == "mps" else nullcontext()
        self._tables = Tables(self.device)
        torch.set_float32_matmul_precision("highest")  # no TF32; torch keeps this per process

    @contextmanager
    def on_this_thread(self) -> Iterator[None]:
        """Torch keeps its thread count, current GPU and grad mode per calling thread."""
        if self._threads is not None and torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # never put back: that could open cuda:0
        with self._turn, torch.inference_mode():
            yield

    def upload(self, values: Floats) -> Tensor:
        with self.on_this_thread():
            return to_device(np.asarray(values, dtype=np.float32), self.device)

    def download(self, values: Tensor) -> Floats:
        with self.on_this_thread():
            return to_host(values.contiguous())

    def select(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        with self.on_this_thread():
            return x.index_select(0, row_index(rows, len(x), self.device))

    def matrix(self, stored: StoredMatrix) -> TorchMatrix:
        matrix = self.matrix_in(stored, None, 0)
        for first, rows in stored.pieces(1):
            self.fill(matrix, first, rows)
        return matrix

    def matrix_bytes(self, stored: StoredMatrix) -> int:
        return bytes_for(parts_of(stored))

    def memory(self, size: int, now: bool = False) -> Tensor:
        allocate = torch.zeros if now else torch.empty
        with self.on_this_thread():
            return allocate(size, dtype=torch.uint8, device=self.device)

    def matrix_in(self, stored: StoredMatrix, memory: Tensor | None, offset: int) -> TorchMatrix:
        with self.on_this_thread():
            home = None if memory is None else memory[offset:]
            return TorchMatrix(stored, self.device, self._tables, home)

    def fill(self, matrix: TorchMatrix, first: int, rows: Bytes) -> None:
        """On CUDA every thread queues on the default stream, so earlier products end first."""
        with self.on_this_thread():
            matrix.fill(first, rows)

    def take_rows(self, matrix: TorchMatrix, rows: Sequence[int]) -> Floats:
        with self.on_this_thread():
            return to_host(matrix.take(row_index(rows, matrix.rows, self.device)).contiguous())

    def linear(
        self,
        x: Tensor,
        matrices: tuple[TorchMatrix, ...],
        norm: Norm | None = None,
        bias: Tensor | None = None,
        add_to: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        with self.on_this_thread():
            h = rms_norm(x, norm)
            parts = [matrix.multiply(h) for matrix in matrices]
            y = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
            if bias is not None:
                y += bias
            return _added(y, scale, add_to)

    def gated_mlp(
        self, x: Tensor, mlp: Mlp, norm: Norm | None, add_to: Tensor | None, scale: float = 1.0
    ) -> Tensor:
        return self.linear(self.gated(x, mlp, norm), (mlp.down,), None, None, add_to, scale)

    def gated(self, x: Tensor, mlp: Mlp, norm: Norm | None) -> Tensor:
        with self.on_this_thread():
            h = rms_norm(x, norm)
            *gate, up = (matrix.multiply(h) for matrix in mlp.first_matrices)
            return activate(mlp.activation, gate[0] if gate else None, up)

    def normed(self, x: Tensor, norm: Norm) -> Tensor:
        with self.on_this_thread():
            return rms_norm(x, norm)

    def add_normed(self, x: Tensor, y: Tensor, norm: Norm) -> Tensor:
        with self.on_this_thread():
            return x + rms_norm(y, norm)

    def norm_columns(self, x: Tensor, start: int, norm: Norm) -> Tensor:
        stop = start + len(norm.weight)
        check_columns(x, start, stop)
        with self.on_this_thread():
            return torch.cat([x[:, :start], rms_norm(x[:, start:stop], norm), x[:, stop:]], dim=1)

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        check_columns(x, start, stop)
        return self.join(x[:, start:stop])

    def join(self, *parts: Tensor) -> Tensor:
        with self.on_this_thread():
            return torch.cat(parts, dim=1)

    def combine(self, a: Tensor, b: Tensor | None, rule: Rule, scale: float = 1.0) -> Tensor:
        check_rule(a, b, rule, scale)
        with self.on_this_thread():
            if isinstance(rule, Activation):
                return (activate(rule, None, a) if b is None else activate(rule, a, b)) * scale
            if rule == "soft_cap":
                return (a / scale).tanh() * scale
            if rule == "silu":
                a = silu(a)
            elif rule == "sigmoid":
                a = a.sigmoid()
            elif rule == "root":
                a = a.abs().clamp(min=1e-6).sqrt() * a.sign()
            return (a if b is None else a + b if rule == "sum" else a * b) * scale

    def normed_parts(self, x: Tensor, size: int, norm: Norm, bias: Tensor | None = None) -> Tensor:
        check_heads(x, size)
        with self.on_this_thread():
            x, norm = torch.unflatten(x, 1, (-1, size)), Norm(norm.weight.view(-1, size), norm.eps)
            if bias is None:
                return rms_norm(x, norm).flatten(1)
            return (rms_norm(x - x.mean(2, keepdim=True), norm) + bias.view(-1, size)).flatten(1)

    def rotated(
        self,
        x: Tensor,
        size: int,
        start: int,
        rotation: Tensor,
        backwards: bool = False,
        paired: bool = False,
    ) -> Tensor:
        check_heads(x, size, start, rotation)
        with self.on_this_thread():
            cos, sin = rotation.unsqueeze(1).chunk(2, dim=-1)
            heads = torch.unflatten(x, 1, (-1, size))
            order, stop = torch.arange(size, device=x.device), start + rotation.shape[1]
            if paired:
                order[start:stop] = order[start:stop].view(-1, 2).T.flatten().clone()
            heads = turned(heads[..., order], start, cos, -sin if backwards else sin)
            return heads[..., order.argsort()].flatten(1)

    def linear_by_head(self, x: Tensor, matrix: TorchMatrix, heads: int) -> Tensor:
        with self.on_this_thread():
            weights = torch.unflatten(
                matrix.take(torch.arange(matrix.rows, device=x.device)), 0, (heads, -1)
            )
            return torch.einsum(
                "thc,hrc->thr", torch.unflatten(x, 1, (heads, -1)), weights
            ).flatten(1)

    def stream_weights(self, logits: Tensor, mixing: StreamMixing) -> Tensor:
        check_mixing(logits, mixing)
        n, eps = mixing.streams, mixing.eps
        with self.on_this_thread():
            z: Tensor = logits * mixing.scale + mixing.bias
            first = z[:, :n].sigmoid() + eps
            if z.shape[1] == n:
                return first
            square = z[:, 2 * n :].reshape(-1, n, n).softmax(2) + eps
            for turn in range(2 * mixing.rounds - 1):
                square = square / (square.sum(1 + turn % 2, keepdim=True) + eps)
            return torch.cat([first, 2 * z[:, n : 2 * n].sigmoid(), square.flatten(1)], dim=1)

    def mix_streams(
        self,
        x: Tensor,
        streams: tuple[int, int],
        weights: Tensor | None,
        start: int = 0,
        add_to: Tensor | None = None,
    ) -> Tensor:
        count = streams[0] * streams[1]
        with self.on_this_thread():
            own = x.new_ones(len(x), count) if weights is None else weights[:, start:][:, :count]
            mixed = torch.unflatten(own, 1, streams).mT @ torch.unflatten(x, 1, (streams[0], -1))
            return _added(mixed.flatten(1), 1, add_to)
