"""How many prompt tokens go into a batch.

Large chunks reuse each weight more. Small ones fill the ring sooner, and hold up for less time
whatever has to follow them round.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

from pipeline.placement import CHUNK_TOKENS

_CHUNK_COST = 4.5  # in tokens: what each chunk pays for reading and unpacking the weights
_DENSE_CHUNK = 128  # beyond which a dense model on a processor gains nothing
_TILES = 12  # tokens that make whole tiles on every instruction set
_SMALLEST = 2 * _TILES
# How long the chunks in flight may take: with a client perhaps to come, and with streams to serve.
_ALONE_S, _BESIDE_STREAMS_S = 0.5, 0.15


class RingShape(NamedTuple):
    """What the scheduler needs to know of a ring."""

    ranks: int
    laps: int = 1
    chunk_tokens: int = CHUNK_TOKENS  # the most that suits every rank's backend
    streams_weights: bool = False
    streams_experts: bool = False

    @property
    def batches(self) -> int:
        """In flight at once: one for each rank to compute, and one for each link to carry."""
        return 2 * self.ranks - 1


class ChunkSizer:
    """Says how many prompt tokens a batch of one ring has room for.

    `fixed` is --chunk-size, and `sparsity` the model's experts for each one that is used.
    """

    def __init__(
        self, ring: RingShape, fixed: int | None, sparsity: float, max_tokens_in_flight: int
    ) -> None:
        self._ring, self._fixed = ring, fixed
        # An expert sees only its share of a chunk, and a backend that asks for larger chunks pays
        # more for each. The best size goes with the root of that cost.
        scale = sparsity * (ring.chunk_tokens / CHUNK_TOKENS) ** 2
        self._cost = _CHUNK_COST * scale
        largest = min(int(_DENSE_CHUNK * scale), max_tokens_in_flight // ring.ranks)
        self._largest = min(max(largest, _DENSE_CHUNK), ring.chunk_tokens)
        self._least = _whole_tiles(self._largest / 4)  # a smaller one is mostly fixed cost
        # Seconds for a token on the busiest rank. They grow along a prompt, as attention does.
        self._token_s: dict[Hashable, float] = {}
        self._best_token_s = math.inf

    def usual(self, prompt_tokens: int) -> int:
        """The size that is fastest for prompts of this many tokens in all."""
        ring = self._ring
        if self._fixed:
            return self._fixed
        if ring.streams_weights:
            return ring.chunk_tokens
        if ring.ranks == 1:
            return self._largest
        # This size minimises the chunks' fixed costs plus the wait for the first to get round.
        best = math.sqrt(self._cost * prompt_tokens / (ring.ranks - 1))
        return min(_whole_tiles(best), self._largest)

    def timely(self, prompt: Hashable, usual: int, has_streams: bool) -> int:
        """`usual`, or less if that much of this prompt would keep others waiting too long."""
        ring, best_s = self._ring, self._best_token_s
        reads_disk = ring.streams_weights or ring.streams_experts  # a small chunk is no quicker
        if self._fixed or reads_disk or best_s == math.inf:
            return usual
        # Alone, a chunk may take as long as the largest does at its best, so no speed is lost.
        alone_s = max(_ALONE_S, self._largest * best_s * ring.ranks)
        allowed_s = _BESIDE_STREAMS_S / ring.ranks if has_streams else alone_s / ring.batches
        tokens = allowed_s / self._token_s.get(prompt, best_s)
        return min(max(_whole_tiles(tokens), self._least), usual)

    def record(self, prompt: Hashable, tokens: int, slowest_s: float) -> None:
        """A batch with a chunk of this prompt took that long on its slowest rank, in one lap."""
        if tokens >= _SMALLEST and slowest_s:
            self._token_s[prompt] = token_s = slowest_s * self._ring.laps / tokens
            self._best_token_s = min(self._best_token_s, token_s)

    def forget(self, prompt: Hashable) -> None:
        self._token_s.pop(prompt, None)


def _whole_tiles(tokens: float) -> int:
    return max(_TILES * round(tokens / _TILES), _SMALLEST)
