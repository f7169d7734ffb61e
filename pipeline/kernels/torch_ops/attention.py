"""Causal grouped-query attention over the paged cache, one tile of scores at a time."""

import torch
from torch import Tensor

from pipeline.kernels.interface import AttentionSpec, Run
from pipeline.kernels.torch_ops import pages
from pipeline.kernels.torch_ops.base import TorchBase, rms_norm

# Scores never exceed [heads, QUERY_TILE, KEY_TILE], however long the context is.
QUERY_TILE = 128
KEY_TILE = 1024


class TorchAttention(TorchBase):
    def new_page(self, spec: AttentionSpec) -> pages.KVPage:
        with self._on_this_thread():
            return pages.new_page(spec, self._device)

    def attend(self, qkv: Tensor, spec: AttentionSpec, rotation: Tensor, runs: list[Run]) -> Tensor:
        with self._on_this_thread():
            return attend(qkv, spec, rotation, runs)


def attend(qkv: Tensor, spec: AttentionSpec, rotation: Tensor, runs: list[Run]) -> Tensor:
    tokens = qkv.shape[0]
    if (covered := sum(run.tokens for run in runs)) != tokens:
        raise ValueError(f"the runs cover {covered} tokens, but the batch has {tokens}")
    heads = [spec.heads, spec.kv_heads, spec.kv_heads]
    # From here on, tensors are [heads, tokens, head_dim].
    q, k, v = torch.split(qkv.reshape(tokens, sum(heads), spec.head_dim).transpose(0, 1), heads)
    q = _rotate(rms_norm(q, spec.q_norm), rotation)
    kv = torch.cat([_rotate(rms_norm(k, spec.k_norm), rotation), v])

    out = qkv.new_empty((tokens, spec.heads, spec.head_dim))
    row = 0
    for run in runs:
        pages.write(run.pages, run.start, kv[:, row : row + run.tokens], spec.cache_type)
        for done in range(0, run.tokens, QUERY_TILE):
            rows = slice(row + done, row + min(done + QUERY_TILE, run.tokens))
            out[rows] = _attend_tile(q[:, rows], run.start + done, run.pages, spec).transpose(0, 1)
        row += run.tokens
    return out.flatten(1)


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation.chunk(2, dim=-1)
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


def _attend_tile(q: Tensor, first: int, cache: list[pages.KVPage], spec: AttentionSpec) -> Tensor:
    """Queries at the positions from `first` on, by a running softmax over tiles of keys."""
    count = q.shape[1]
    end = first + count
    window = spec.window or end
    # The query heads that share a KV head become rows of one product.
    q = q.reshape(spec.kv_heads, -1, spec.head_dim)
    # Not -inf: a query that sees nothing in a tile must get weights of 0 from it, not NaN.
    peak = q.new_full((*q.shape[:2], 1), torch.finfo(torch.float32).min)
    total, mixed = torch.zeros_like(peak), torch.zeros_like(q)

    for start in range(max(0, first + 1 - window), end, KEY_TILE):
        stop = min(start + KEY_TILE, end)
        k, v = pages.read(cache, start, stop).chunk(2)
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
    return (mixed / total).reshape(spec.heads, count, spec.head_dim)
