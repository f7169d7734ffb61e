"""The rotation and the trellis in numpy: the twins of csrc/rotation.h and csrc/trellis.h."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]

LANES, FINE = 16, 16
_PASSES, _ROOT_TWO = 6, np.float32(2**0.5)

_NODES = np.arange(16)
# By a symbol's low bit, then by node.
_AFTER = np.array([_NODES >> 1 ^ (_NODES & 1) * (0o23 >> 1) ^ odd * (0o04 >> 1) for odd in (0, 1)])
_BEFORE = _AFTER.argsort(axis=1)
_SUBSET = (_BEFORE & 1) + np.array([[0], [2]])  # point % 4 on the way in


def _flip_signs(x: Floats) -> Floats:
    mixed = np.arange(len(x), dtype=np.uint32) * np.uint32(0x9E3779B1)
    return np.where((mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B) >> 31, -x, x)


def rotate(x: Floats) -> Floats:
    x, (half, odd) = _flip_signs(x), divmod(len(x), 2)
    for _ in range(_PASSES):
        a, b, out = x[:half], x[half : 2 * half], np.empty_like(x)
        out[:odd], out[odd::2], out[odd + 1 :: 2] = x[2 * half :] * _ROOT_TWO, a + b, a - b
        x = out
    return x


def rotate_back(x: Floats) -> Floats:
    odd = len(x) % 2
    for _ in range(_PASSES):
        a, b = x[odd::2], x[odd + 1 :: 2]
        x = np.concatenate([a + b, a - b, x[:odd] * _ROOT_TWO])
    return _flip_signs(x)


def in_lanes(x: NDArray[np.generic]) -> NDArray[np.generic]:
    """`[steps, LANES]`, with zeros at the end."""
    return np.concatenate([x, np.zeros(-len(x) % LANES, x.dtype)]).reshape(-1, LANES)


def find_points(targets: Ints) -> Ints:
    """The allowed points nearest to the targets, by Viterbi's search."""
    grid = in_lanes(targets).astype(np.int64)
    above = grid[:, None] + 3 * FINE // 2 - FINE * np.arange(4)[:, None]  # [steps, 4, LANES]
    errors = (above % (4 * FINE) - 2 * FINE) ** 2
    sums = np.where(_NODES, 8192, 0)[:, None].repeat(LANES, axis=1)
    choices = []
    for step in errors:
        even, odd = sums[_BEFORE] + step[_SUBSET]
        choices.append(odd < even)
        sums = np.minimum(even, odd)
    nodes, lanes, subsets = sums.argmin(axis=0), np.arange(LANES), np.empty_like(grid)
    for i in reversed(range(len(grid))):
        odd = choices[i][nodes, lanes].view(np.uint8)
        subsets[i], nodes = _SUBSET[odd, nodes], _BEFORE[odd, nodes]
    nearest: Ints = (grid + 3 * FINE // 2 - FINE * subsets) // (4 * FINE) * 4 + subsets
    return nearest.ravel()[: len(targets)]


def follow_symbols(symbols: Ints) -> Floats:
    """What the symbols stand for, in units of half the lattice's step."""
    grid = in_lanes(symbols).astype(np.int64)
    nodes = np.zeros_like(grid)
    for i in range(1, len(grid)):
        nodes[i] = _AFTER[grid[i - 1] & 1, nodes[i - 1]]
    return (4 * grid + 2 * (nodes & 1) + 1).astype(np.float32).ravel()[: len(symbols)]
