"""Causal grouped-query attention over the paged cache, one tile of scores at a time."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.kernels.interface import AttentionSpec, Norm, Run

from . import pages
from .base import TorchBase, rms_norm
from .matrices import TorchMatrix

# Scores never exceed [heads, QUERY_TILE, KEY_TILE], however long the context is.
QUERY_TILE = 128
KEY_TILE = 1024


class _PagePool(NamedTuple):
    spec: AttentionSpec
    device: torch.device
    on_this_thread: Callable[[], AbstractContextManager[None]]

    def new(self) -> pages.KVPage:
        with self.on_this_thread():
            return pages.new_page(self.spec, self.device)

    def copy(self, page: pages.KVPage) -> pages.KVPage:
        with self.on_this_thread():
            return pages.copy(page)

    def dump(self, page: pages.KVPage, tokens: int) -> bytes:
        with self.on_this_thread():
            return pages.dump(self.spec, page, tokens)

    def load(self, data: bytes) -> pages.KVPage:
        with self.on_this_thread():
            return pages.load(self.spec, data, self.device)


class TorchAttention(TorchBase):
    """The attention ops in torch."""

    def page_pool(self, spec: AttentionSpec) -> _PagePool:
        return _PagePool(spec, self._device, self._on_this_thread)

    def attend(
        self, qkv: Tensor, spec: AttentionSpec, rotation: Tensor | None, plan: list[Run]
    ) -> Tensor:
        with self._on_this_thread():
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
        with self._on_this_thread():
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
    # From here on, tensors are [heads, tokens, head_dim].
    q, k, v = torch.split(qkv.reshape(tokens, sum(heads), spec.head_dim).transpose(0, 1), heads)
    q, gate = (q[0::2], q[1::2]) if spec.gated else (q, None)
    q = _placed(q, spec.q_norm, rotation, spec)
    kv = torch.cat([_placed(k, spec.k_norm, rotation, spec), v])

    out = qkv.new_empty((tokens, spec.heads, spec.value_dim))
    row = 0
    for run in runs:
        pages.write(run.pages, run.start, kv[:, row : row + run.tokens], spec.cache_type)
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
    if rotation is None:
        return x
    start, stop = spec.latent, spec.latent + rotation.shape[1]
    cos, sin = rotation.chunk(2, dim=-1)
    a, b = x[..., start:stop].chunk(2, dim=-1)
    return torch.cat([x[..., :start], a * cos - b * sin, a * sin + b * cos, x[..., stop:]], dim=-1)


def _attend_tile(q: Tensor, first: int, cache: list[pages.KVPage], spec: AttentionSpec) -> Tensor:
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
        kv = pages.read(cache, start, stop)
        k, v = (kv, kv[..., : spec.latent]) if spec.latent else kv.chunk(2)
        scores = (q @ k.transpose(1, 2)).mul_(spec.scale)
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
