"""What one layer remembers of one sequence."""

from ..kernels.interface import PAGE_TOKENS, AttentionSpec, Ops, Page, Run


def page_bytes(spec: AttentionSpec) -> int:
    bytes_a_value = {"f32": 4, "f16": 2, "q8_0": 1 + 4 / 32}[spec.cache_type]
    return int(2 * PAGE_TOKENS * spec.kv_heads * spec.head_dim * bytes_a_value)


class KVState:
    """Keys and values, in pages that are taken as the sequence grows."""

    def __init__(self, ops: Ops, spec: AttentionSpec) -> None:
        self._ops = ops
        self._spec = spec
        self._pages: list[Page] = []
        self.length = 0

    @property
    def size(self) -> int:
        return len(self._pages) * page_bytes(self._spec)

    def claim(self, start: int, tokens: int) -> Run:
        """Forget all from `start` on, and make room for `tokens` positions there."""
        if start > self.length:
            raise ValueError(f"a span starts at {start}, past its sequence's end at {self.length}")
        self.length = start + tokens
        pages, needed = self._pages, -(-self.length // PAGE_TOKENS)
        del pages[needed:]
        while len(pages) < needed:
            pages.append(self._ops.new_page(self._spec))
        return Run(pages, start, tokens)
