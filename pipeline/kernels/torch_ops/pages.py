"""The KV cache: how a page stores keys and values, and access by position across pages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pipeline.errors import InputError
from pipeline.kernels.interface import PAGE_TOKENS, AttentionSpec

from .blocks import runs_of
from .devices import to_device

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "q8_0": torch.int8}
_F16_MAX = 65504.0
_Q8_BLOCK = 32


@dataclass(frozen=True, eq=False)
class KVPage:
    """The keys and values of PAGE_TOKENS positions of one layer."""

    values: Tensor  # [cached_heads, PAGE_TOKENS, head_dim]: the keys' heads, then the values'
    scales: Tensor | None  # q8_0 only: float32 [cached_heads, PAGE_TOKENS, blocks]


def new_page(spec: AttentionSpec, device: torch.device) -> KVPage:
    if spec.cache_type not in _DTYPES:
        raise InputError(f"unknown cache type {spec.cache_type!r}: use {', '.join(_DTYPES)}")

    def zeros(length: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros((spec.cached_heads, PAGE_TOKENS, length), dtype=dtype, device=device)

    blocks = -(-spec.head_dim // _Q8_BLOCK)
    scales = zeros(blocks, torch.float32) if spec.cache_type == "q8_0" else None
    return KVPage(zeros(spec.head_dim, _DTYPES[spec.cache_type]), scales)


def copy(page: KVPage) -> KVPage:
    return KVPage(page.values.clone(), None if page.scales is None else page.scales.clone())


def dump(spec: AttentionSpec, page: KVPage, tokens: int) -> bytes:
    records = spec.new_records(tokens)
    records["values"] = page.values[:, :tokens].transpose(0, 1).cpu().numpy()
    if page.scales is not None:
        records["scales"] = page.scales[:, :tokens].transpose(0, 1).cpu().numpy()
    return records.tobytes()


def load(spec: AttentionSpec, data: bytes, device: torch.device) -> KVPage:
    records, page = spec.read_records(data), new_page(spec, device)
    for name, part in (("values", page.values), ("scales", page.scales)):
        if part is not None:
            part[:, : len(records)] = to_device(np.swapaxes(records[name], 0, 1), device)
    return page


def write(pages: Sequence[KVPage], start: int, kv: Tensor, cache_type: str) -> None:
    """Store float32 `[cached_heads, tokens, head_dim]` from position `start` on."""
    values, scales = _encode(kv, cache_type)
    for page, inside, among in _spans(pages, start, start + kv.shape[1]):
        page.values[:, inside] = values[:, among]
        if page.scales is not None and scales is not None:
            page.scales[:, inside] = scales[:, among]


def read(pages: Sequence[KVPage], start: int, stop: int) -> Tensor:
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
