"""Causal grouped-query attention in torch, over a paged cache, one tile of scores at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pipeline.errors import InputError
from pipeline.kernels.interface import PAGE_TOKENS, AttentionSpec, Norm, Run

from .base import TorchBase, rms_norm
from .devices import to_device
from .matrices import TorchMatrix, runs_of

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "q8_0": torch.int8}
_F16_MAX = 65504.0
_Q8_BLOCK = 32

# Scores never exceed [heads, QUERY_TILE, KEY_TILE], however long the context is.
QUERY_TILE = 128
KEY_TILE = 1024


@dataclass(frozen=True, eq=False)
class KVPage:
    """The keys and values of PAGE_TOKENS positions of one layer."""

    values: Tensor  # [cached_heads, PAGE_TOKENS, head_dim]: the keys' heads, then the values'
    scales: Tensor | None  # q8_0 only: float32 [cached_heads, PAGE_TOKENS, blocks]


class _PagePool(NamedTuple):
    spec: AttentionSpec
    ops: TorchBase

    def new(self) -> KVPage:
        spec, shape = self.spec, (self.spec.cached_heads, PAGE_TOKENS)
        if spec.cache_type not in _DTYPES:
            raise InputError(f"unknown cache type {spec.cache_type!r}: use {', '.join(_DTYPES)}")

        def zeros(length: int, dtype: torch.dtype) -> Tensor:
            with self.ops.on_this_thread():
                return torch.zeros((*shape, length), dtype=dtype, device=self.ops.device)

        blocks = -(-spec.head_dim // _Q8_BLOCK)
        scales = zeros(blocks, torch.float32) if spec.cache_type == "q8_0" else None
        return KVPage(zeros(spec.head_dim, _DTYPES[spec.cache_type]), scales)

    def copy(self, page: KVPage) -> KVPage:
        with self.ops.on_this_thread():
            return KVPage(page.values.clone(), None if page.scales is None else page.scales.clone())

    def dump(self, page: KVPage, tokens: int) -> bytes:
        records = self.spec.new_records(tokens)
        with self.ops.on_this_thread():
            records["values"] = page.values[:, :tokens].transpose(0, 1).cpu().numpy()
            if page.scales is not None:
                records["scales"] = page.scales[:, :tokens].transpose(0, 1).cpu().numpy()
        return records.tobytes()

    def load(self, data: bytes) -> KVPage:
        records, page = self.spec.read_records(data), self.new()
        with self.ops.on_this_thread():
            for name, part in (("values", page.values), ("scales", page.scales)):
                if part is not None:
                    by_head = np.swapaxes(records[name], 0, 1)
                    part[:, : len(records)] = to_device(by_head, self.ops.device)
        return page


def _write(pages: Sequence[KVPage], start: int, kv: Tensor, cache_type: str) -> None:
    """Store float32 `[cached_heads, tokens, head_dim]` from position `start` on."""
    values, scales = _encode(kv, cache_type)
    for page, inside, among in _spans(pages, start, start + kv.shape[1]):
        page.values[:, inside] = values[:, among]
        if page.scales is not None and scales is not None:
            page.scales[:, inside] = scales[:, among]


def _read(pages: Sequence[KVPage], start: int, stop: int) -> Tensor:
    """Positions `[start, stop)`, and no others: float32 `[cached_heads, positions, head_dim]`."""
    spans = list(_spans(pages, start, stop))
    kv = torch.cat([page.values[:, inside] for page, inside, _ in spans], dim=1).float()
    scales = [page.scales[:, inside] for page, inside, _ in spans if page.scales is not None]
    if not scales:
        return kv
    scaled = _blocks(kv) * torch.cat(scales, dim=1).unsqueeze(-1)
    return scaled.flatten(-2)[..., : kv.shape[-1]]


def _spans(pages: Sequence[KVPage], start: int, stop: int) -> Iterator[tuple[KVPage, slice, slice]]:
    """Each page that `[start, stop)` meets, with the overlap counted from it and from `start`."""
    for base in range(start - start % PAGE_TOKENS, stop, PAGE_TOKENS):
        low, high = max(start, base), min(stop, base + PAGE_TOKENS)
        page = pages[base // PAGE_TOKENS]
        yield page, slice(low - base, high - base), slice(low - start, high - start)


def _encode(kv: Tensor, cache_type: str) -> tuple[Tensor, Tensor | None]:
    if cache_type == "f32":
        return kv, None
    if cache_type == "f16":
        return kv.clamp(-_F16_MAX, _F16_MAX).half(), None  # clamp lets NaN through
    blocks = _blocks(kv)
    scales = blocks.abs().amax(dim=-1) / 127
    # A block of zeros divides to NaN, and wants codes of 0. A true NaN lives on in its scale.
    codes = (blocks / scales.unsqueeze(-1)).nan_to_num(0.0).round().clamp(-127, 127)
    return codes.flatten(-2)[..., : kv.shape[-1]].to(torch.int8), scales


def _blocks(values: Tensor) -> Tensor:
    """`[..., head_dim]` as `[..., blocks, 32]`, with zeros after a short last block."""
    short = -values.shape[-1] % _Q8_BLOCK
    return runs_of(pad(values, (0, short)) if short else values, _Q8_BLOCK)


class TorchAttention(TorchBase):
    """The attention ops in torch."""

    def page_pool(self, spec: AttentionSpec) -> _PagePool:
        return _PagePool(spec, self)

    def attend(
        self, qkv: Tensor, spec: AttentionSpec, rotation: Tensor | None, plan: list[Run]
    ) -> Tensor:
        with self.on_this_thread():
            return attend(qkv, spec, rotation, plan)

    def attend_latent(
        self,
        q: Tensor,
        kv: Tensor,
        absorbed: tuple[TorchMatrix, TorchMatrix],
        spec: AttentionSpec,
        rotation: Tensor,
        plan: list[Run],
    ) -> Tensor:
        with self.on_this_thread():
            k_b, v_b = absorbed
            q = torch.unflatten(q, 1, (spec.heads, -1))
            q = torch.cat([_by_head(q[..., : k_b.columns], k_b), q[..., k_b.columns :]], dim=-1)
            mixed = attend(torch.cat([q.flatten(1), kv], dim=1), spec, rotation, plan)
            return _by_head(torch.unflatten(mixed, 1, (spec.heads, -1)), v_b).flatten(1)


def _by_head(x: Tensor, matrix: TorchMatrix) -> Tensor:
    """`[tokens, heads, columns]`, each head by its own share of the matrix's rows."""
    weights = matrix.take(torch.arange(matrix.rows, device=x.device))
    return torch.einsum("thc,hrc->thr", x, torch.unflatten(weights, 0, (x.shape[1], -1)))


def attend(qkv: Tensor, spec: AttentionSpec, rotation: Tensor | None, runs: list[Run]) -> Tensor:
    tokens = qkv.shape[0]
    if (covered := sum(run.tokens for run in runs)) != tokens:
        raise ValueError(f"the runs cover {covered} tokens, but the batch has {tokens}")
    heads = [spec.heads * (1 + spec.gated), spec.kv_heads, spec.cached_heads - spec.kv_heads]
    if spec.reads_only:
        heads[1:] = 0, 0
    # From here on, tensors are [heads, tokens, head_dim].
    q, k, v = torch.split(qkv.reshape(tokens, sum(heads), spec.head_dim).transpose(0, 1), heads)
    q, gate = (q[0::2], q[1::2]) if spec.gated else (q, None)
    if spec.query_scales:
        assert rotation is not None
        q = _placed(q, spec.q_norm, rotation[:, :-1], spec) * rotation[:, -1:]
        rotation = rotation[:, :-1]
    else:
        q = _placed(q, spec.q_norm, rotation, spec)
    kv = torch.cat([_placed(k, spec.k_norm, rotation, spec), rms_norm(v, spec.v_norm)])

    out = qkv.new_empty((tokens, spec.heads, spec.value_dim))
    row = 0
    for run in runs:
        if not spec.reads_only:
            _write(run.pages, run.start, kv[:, row : row + run.tokens], spec.cache_type)
        for done in range(0, run.tokens, QUERY_TILE):
            rows = slice(row + done, row + min(done + QUERY_TILE, run.tokens))
            out[rows] = _attend_tile(q[:, rows], run.start + done, run.pages, spec).transpose(0, 1)
        row += run.tokens
    if gate is not None:
        out *= gate.transpose(0, 1).sigmoid()
    return out.flatten(1)


def _placed(x: Tensor, norm: Norm | None, rotation: Tensor | None, spec: AttentionSpec) -> Tensor:
    """Queries or keys, normed and then turned to their positions."""
    if spec.latent:
        x = torch.cat([rms_norm(x[..., : spec.latent], norm), x[..., spec.latent :]], dim=-1)
    else:
        x = rms_norm(x, norm)
    if rotation is None or not rotation.shape[1]:
        return x
    start, stop = spec.latent, spec.latent + rotation.shape[1]
    cos, sin = rotation.chunk(2, dim=-1)
    a, b = x[..., start:stop].chunk(2, dim=-1)
    return torch.cat([x[..., :start], a * cos - b * sin, a * sin + b * cos, x[..., stop:]], dim=-1)


def _attend_tile(q: Tensor, first: int, cache: list[KVPage], spec: AttentionSpec) -> Tensor:
    """Queries at the positions from `first` on, by a running softmax over tiles of keys."""
    count = q.shape[1]
    end = first + count
    window = spec.window or end
    # The query heads that share a KV head become rows of one product.
    q = q.reshape(spec.kv_heads, -1, spec.head_dim)
    # Not -inf: a query that sees nothing in a tile must get weights of 0 from it, not NaN.
    peak = q.new_full((*q.shape[:2], 1), torch.finfo(torch.float32).min)
    total, mixed = torch.zeros_like(peak), q.new_zeros((*q.shape[:2], spec.value_dim))
    if spec.sinks is not None:  # a first score, with a value of zeros
        peak = spec.sinks.unsqueeze(1).expand(-1, count).reshape(peak.shape)
        total = torch.ones_like(peak)

    for start in range(max(0, first + 1 - window), end, KEY_TILE):
        stop = min(start + KEY_TILE, end)
        kv = _read(cache, start, stop)
        k, v = (kv, kv[..., : spec.latent]) if spec.latent else kv.chunk(2)
        scores = (q @ k.transpose(1, 2)).mul_(spec.scale)
        if spec.soft_cap:
            scores.div_(spec.soft_cap).tanh_().mul_(spec.soft_cap)
        if stop - 1 > first or end - 1 - start >= window:  # some query may not see some key
            queries = torch.arange(first, end, device=q.device)
            age = queries.unsqueeze(1) - torch.arange(start, stop, device=q.device)
            hidden = (age < 0) | (age >= window)
            scores.view(spec.heads, count, stop - start).masked_fill_(hidden, -torch.inf)
        new_peak = torch.maximum(peak, scores.amax(dim=-1, keepdim=True))
        weights, fade = scores.sub_(new_peak).exp_(), (peak - new_peak).exp()
        total = total * fade + weights.sum(dim=-1, keepdim=True)
        mixed = mixed * fade + weights @ v
        peak = new_peak
    return (mixed / total).reshape(spec.heads, count, spec.value_dim)
