"""Causal grouped-query attention in torch, over a paged cache, one tile of scores at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pipeline.errors import InputError
from pipeline.kernels.interface import (
    PAGE_TOKENS,
    AttentionSpec,
    Choice,
    Chosen,
    Entries,
    Norm,
    Pooling,
    Run,
    check_keys,
    check_sparse,
)

from .base import TorchBase, rms_norm, turned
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
        self,
        qkv: Tensor,
        spec: AttentionSpec,
        rotation: Tensor | None,
        plan: list[Run],
        chosen: Chosen | None = None,
        entries: Entries | None = None,
        ahead: Tensor | None = None,
    ) -> Tensor:
        check_sparse(spec, chosen, entries)
        with self.on_this_thread():
            return attend(qkv, spec, rotation, plan, chosen, entries, ahead)

    def attend_latent(
        self,
        q: Tensor,
        kv: Tensor,
        absorbed: tuple[TorchMatrix, TorchMatrix],
        spec: AttentionSpec,
        rotation: Tensor | None,
        plan: list[Run],
        chosen: Chosen | None = None,
    ) -> Tensor:
        with self.on_this_thread():
            (k_b, v_b), heads = absorbed, (spec.heads, -1)
            q = torch.unflatten(q, 1, heads)
            latent = self.linear_by_head(q[..., : k_b.columns].flatten(1), k_b, spec.heads)
            q = torch.cat([torch.unflatten(latent, 1, heads), q[..., k_b.columns :]], dim=-1)
            mixed = self.attend(torch.cat([q.flatten(1), kv], dim=1), spec, rotation, plan, chosen)
            return self.linear_by_head(mixed, v_b, spec.heads)

    def store(self, keys: Tensor, spec: AttentionSpec, plan: list[Run]) -> None:
        check_keys(spec)
        with self.on_this_thread():
            for run, own in zip(plan, torch.split(keys, [run.tokens for run in plan]), strict=True):
                lasts = own[(-1 - run.start) % spec.rate :: spec.rate]
                if len(lasts):
                    _write(run.pages, run.start // spec.rate, lasts.unsqueeze(0), spec.cache_type)

    def compress(self, rows: Tensor, pooling: Pooling, plan: list[Run]) -> Tensor:
        self.store(rows, pooling.spec(rows.shape[1]), plan)
        rate, row = pooling.rate, 0
        with self.on_this_thread():
            out = rows.new_zeros(len(rows), pooling.width(rows.shape[1]))
            for pages, start, tokens in plan:
                first, stop = start // rate, (start + tokens) // rate
                if first < stop:
                    since = max(first - pooling.overlaps, 0)
                    held = _read(pages, since * rate, stop * rate).view(stop - since, rate, -1)
                    entries = _pooled(held, pooling)[first - since :]
                    out[row + (-1 - start) % rate : row + tokens : rate] = entries
                row += tokens
            return out

    def choose_positions(
        self,
        q: Tensor,
        weights: Tensor | None,
        spec: AttentionSpec,
        plan: list[Run],
        choice: Choice,
    ) -> Chosen:
        check_keys(spec, to_choose=True)
        with self.on_this_thread():
            q = torch.unflatten(q, 1, (spec.heads, -1))
            weights = q.new_ones(q.shape[:2]) if weights is None else weights
            return torch.cat(
                [
                    _choose_tile(
                        q[rows], weights[rows], first, plan[index].pages, spec.rate, choice
                    )
                    for index, rows, first in _tiles(plan)
                ]
            )


def _tiles(runs: list[Run]) -> Iterator[tuple[int, slice, int]]:
    """Each tile of queries: its run's number, its rows, and its first position."""
    row = 0
    for index, (_, start, tokens) in enumerate(runs):
        for done in range(0, tokens, QUERY_TILE):
            yield index, slice(row + done, row + min(done + QUERY_TILE, tokens)), start + done
        row += tokens


def _pooled(rows: Tensor, pooling: Pooling) -> Tensor:
    """`[entries, rate, row]` as `[entries, width]`. The first has nothing before it."""
    if pooling.bias is None:
        return rows.mean(1)
    values, scores = rows.chunk(2, dim=2)
    scores = scores + pooling.bias
    if pooling.overlaps:
        values, scores = _overlapped(values, 0), _overlapped(scores, -torch.inf)
    return (values * scores.softmax(1)).sum(1)


def _overlapped(x: Tensor, nothing: float) -> Tensor:
    for_next, own = x.chunk(2, dim=2)
    return torch.cat([pad(for_next[:-1], (0, 0, 0, 0, 1, 0), value=nothing), own], dim=1)


def _choose_tile(
    q: Tensor, weights: Tensor, first: int, pages: list[KVPage], rate: int, choice: Choice
) -> Tensor:
    ends = torch.arange(first + 1, first + 1 + len(q), device=q.device).unsqueeze(1)
    whole, longest = ends // rate, (first + len(q)) // rate
    merits = q.new_zeros(len(q), max(longest, choice.entries))
    for start in range(0, longest if longest > choice.entries else 0, KEY_TILE):
        keys = _read(pages, start, min(start + KEY_TILE, longest))[0]
        merits[:, start : start + len(keys)] = (weights.unsqueeze(1) @ (q @ keys.T).relu())[:, 0]
    merits.masked_fill_(torch.arange(merits.shape[1], device=q.device) >= whole, -torch.inf)
    best = merits.sort(dim=1, descending=True, stable=True).indices[:, : choice.entries]
    listed, counts = best.sort(dim=1).values, whole.clamp(max=choice.entries)
    places = torch.arange(choice.most(rate), device=q.device)
    if choice.as_positions:
        inside = listed[:, (places // rate).clamp(max=choice.entries - 1)] * rate + places % rate
        listed = torch.where(places < counts * rate, inside, places + (whole - counts) * rate)
        counts = counts * rate + ends % rate
    return torch.cat([counts, listed * (places < counts)], dim=1).int()


def attend(
    qkv: Tensor,
    spec: AttentionSpec,
    rotation: Tensor | None,
    runs: list[Run],
    chosen: Chosen | None = None,
    entries: Entries | None = None,
    ahead: Tensor | None = None,
) -> Tensor:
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
        row += run.tokens
    for index, rows, first in _tiles(runs):
        own = None if chosen is None else chosen[rows]
        seen = _seen(
            runs[index].pages, first, rows.stop - rows.start, spec.window, None if entries else own
        )
        if ahead is not None:
            seen = _seen_ahead(runs[index], first, ahead[rows], spec.window)
        if entries:
            more = _seen(
                entries.plan[index].pages, first, rows.stop - rows.start, 0, own, entries.rate
            )
            seen = chain(seen, more)
        out[rows] = _attend_tile(q[:, rows], seen, spec).transpose(0, 1)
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
    return turned(x, spec.latent, *rotation.chunk(2, dim=-1))


def _seen(
    pages: list[KVPage], first: int, count: int, window: int, chosen: Tensor | None, rate: int = 1
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """For the queries from position `first` on: each tile of keys and values, and which of them are
    hidden from each query, if any is."""
    end = (first + count) // rate
    window = window or first + count
    for start in range(max(0, first + 1 - window), end, KEY_TILE):
        stop, hidden = min(start + KEY_TILE, end), None
        kv = _read(pages, start, stop)
        if chosen is not None:
            counts, listed = chosen[:, :1], chosen[:, 1:].long() - start
            places = torch.arange(listed.shape[1], device=kv.device)
            is_here = (places < counts) & (listed >= 0) & (listed < stop - start)
            hidden = kv.new_ones((count, stop - start + 1), dtype=torch.bool)
            hidden = hidden.scatter(1, torch.where(is_here, listed, stop - start), False)[:, :-1]
        elif stop > (first + 1) // rate or end - 1 - start >= window:
            lasts = torch.arange(first + 1, first + 1 + count, device=kv.device) // rate - 1
            age = lasts.unsqueeze(1) - torch.arange(start, stop, device=kv.device)
            hidden = (age < 0) | (age >= window)
        yield kv, hidden


def _seen_ahead(
    run: Run, first: int, ahead: Tensor, window: int
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """As `_seen`, for queries that also see so many later positions."""
    end = run.start + run.tokens
    window = window or end
    own = torch.arange(first, first + len(ahead), device=ahead.device).unsqueeze(1)
    for start in range(max(0, first + 1 - window), end, KEY_TILE):
        stop = min(start + KEY_TILE, end)
        age = own - torch.arange(start, stop, device=ahead.device)
        yield _read(run.pages, start, stop), (age < -ahead) | (age >= window)


def _attend_tile(
    q: Tensor, seen: Iterator[tuple[Tensor, Tensor | None]], spec: AttentionSpec
) -> Tensor:
    """A running softmax over tiles of keys."""
    count = q.shape[1]
    # The query heads that share a KV head become rows of one product.
    q = q.reshape(spec.kv_heads, -1, spec.head_dim)
    # Not -inf: a query that sees nothing in a tile must get weights of 0 from it, not NaN.
    peak = q.new_full((*q.shape[:2], 1), torch.finfo(torch.float32).min)
    total, mixed = torch.zeros_like(peak), q.new_zeros((*q.shape[:2], spec.value_dim))
    if spec.sinks is not None:  # a first score, with a value of zeros
        peak = spec.sinks.unsqueeze(1).expand(-1, count).reshape(peak.shape)
        total = torch.ones_like(peak)

    for kv, hidden in seen:
        k, v = (kv, kv[..., : spec.latent]) if spec.latent else kv.chunk(2)
        scores = (q @ k.transpose(1, 2)).mul_(spec.scale)
        if spec.soft_cap:
            scores.div_(spec.soft_cap).tanh_().mul_(spec.soft_cap)
        if hidden is not None:
            scores.view(spec.heads, count, -1).masked_fill_(hidden, -torch.inf)
        new_peak = torch.maximum(peak, scores.amax(dim=-1, keepdim=True))
        weights, fade = scores.sub_(new_peak).exp_(), (peak - new_peak).exp()
        total = total * fade + weights.sum(dim=-1, keepdim=True)
        mixed = mixed * fade + weights @ v
        peak = new_peak
    return (mixed / total).reshape(spec.heads, count, spec.value_dim)
