"""What decides whether state can be reused: the model, the options and the ring's codecs."""

import math
from collections.abc import Collection
from typing import NamedTuple

from pipeline.model.config.attention import RopeConfig


class CacheConfig(NamedTuple):
    """The settings that last for the engine's whole life."""

    # Up to this position a commit frees nothing, so none is made and any rewind stays possible.
    # It is 0 with a recurrent layer, and otherwise the shortest sliding window, if there is one.
    forgets_after: float = math.inf
    prefix_cache: bool = False  # whether a request may reuse the state of any other
    turn_ends: Collection[int] = ()  # the tokens that close a chat message
    rope: RopeConfig | None = None  # the model's, if it depends on a sequence's length


class CacheSalt(NamedTuple):
    """What a request's state depends on besides its tokens. Only the same salt can reuse it."""

    solo: bool = False  # it did without expert peers whose links are lossy
    rope_excess: int = 0


class Provenance(NamedTuple):
    """A ring's lossy codecs. Rings with one provenance give the same state under any split."""

    # For each lossy cut: the number of layers before it, and its types for prefill and decode.
    losses: tuple[tuple[int, str, str], ...] = ()
    experts: str | None = None  # the lossy type in which the head's expert peers get activations

    @property
    def replies_differ(self) -> bool:
        """Whether a link codes a generated token unlike the same token in a prompt."""
        return any(prefill != decode for _, prefill, decode in self.losses)

    def __str__(self) -> str:
        parts = []
        for layer, prefill, decode in self.losses:
            types = prefill if prefill == decode else f"{prefill}/{decode}"
            parts.append(f"{types} before layer {layer}")
        if self.experts:
            parts.append(f"{self.experts} to expert peers")
        return ", ".join(parts) or "exact links"
