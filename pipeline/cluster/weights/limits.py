"""The limits of a transfer of weights, and the error for one that is declined."""

from pipeline.errors import RingError
from pipeline.params import ContextParams

PIECE_BYTES = 16 << 20
SMALL_PIECE_BYTES = 1 << 20
PIECES_IN_FLIGHT = 2  # one travels while the other is written
MAX_LISTING_BYTES = 64 << 20


class WeightsRefused(RingError):
    """The rank is alive, but cannot take these weights. Asking again will not help.

    With `fits_alone`, only other weights that are in use keep these out of its cache.
    """

    def __init__(self, reason: str, bad_input: bool = False, fits_alone: bool = False) -> None:
        super().__init__(reason)
        self.bad_input, self.fits_alone = bad_input, fits_alone


def piece_bytes(params: ContextParams) -> int:
    """A transfer holds about three pieces on each side, which a tight cap has no room for."""
    return SMALL_PIECE_BYTES if params.max_memory else PIECE_BYTES
