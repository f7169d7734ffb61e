"""A large matrix that stays on disk, since a token needs only one row of it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.kernels.interface import Floats

from .loader import Loader


class Table:
    """One of a layer's `tables`. Its rows are read on the host, as they are needed."""

    def __init__(self, load: Loader, name: str) -> None:
        self._tensor = load.checkpoint.loaded(name, load.quant)

    def rows(self, ids: Sequence[int]) -> Floats:
        tensor, (distinct, order) = self._tensor, np.unique(ids, return_inverse=True)
        data = np.concatenate([tensor.read_rows(row, row + 1) for row in distinct.tolist()])
        taken = replace(tensor, shape=(len(data), tensor.shape[-1]), read=lambda a, b: data[a:b])
        return taken.floats()[order]
