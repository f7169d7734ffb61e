"""Damage to bytes, and to the trees that JSON and msgpack hold. All of it follows from `rng`."""

import copy
import math

EDGES = [0, 1, 2, 3, 7, 31, 33, 63, 64, 65, 255, 4097]
EDGES += [(1 << bits) + step for bits in (15, 16, 20, 24, 26, 31, 32, 40, 63) for step in (-1, 0)]
EDGES += [(1 << 64) - 1]
_FLOATS = [0.0, -0.0, 0.5, -1.0, 1.0, 2.0, 1e-29, 1e-320, 1e29, 1e308, math.inf, math.nan]
_TEXTS = ["", " ", "\0", "../x", "/", ":", "é\n", "%s{}", "-1", "1e999", "9" * 5000, "[::1]:1"]
_OTHERS = [None, True, False, [], {}, [[]], [None], [0], [0, 0], [""], {"": 0}, [{}], b"", b"\xff"]


def damage_bytes(rng, data, within=None):
    """`within` keeps the changes to the start, where a file's header is."""
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 3, 8))):
        at, size = rng.randrange(min(within or len(data), len(data)) + 1), rng.choice((1, 2, 4, 8))
        match rng.randrange(12):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + size]
            case 2:
                data[at:at] = rng.randbytes(size)
            case 3:
                other = rng.randrange(len(data) + 1)
                _overwrite(data, at, data[other : other + 8 * size])
            case 4:
                _overwrite(data, at, rng.choice((b"\0", b"\xff", b"\x7c")) * 8 * size)
            case 5 | 6 | 7:
                _overwrite(data, at, rng.choice(EDGES).to_bytes(8, "little")[:size])
            case 8:
                _overwrite(data, at, rng.randbytes(size))
            case _ if at < len(data):
                data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def _overwrite(data, at, patch):
    patch = patch[: len(data) - at]
    data[at : at + len(patch)] = patch


def damage_tree(rng, tree):
    """A copy with a few values changed, dropped or repeated. Tuples come back as lists."""
    root = [_thawed(tree)]
    for _ in range(rng.choice((1, 1, 1, 2, 3))):
        parent, key = _some_place(rng, root)
        way = rng.randrange(12) if parent is not root else None
        if way == 0:
            del parent[key]
        elif way == 1 and isinstance(parent, list):
            parent.insert(key, copy.deepcopy(parent[key]))
        elif way == 1:
            parent[_other_text(rng, key)] = parent.pop(key)
        elif way == 2:
            other, at = _some_place(rng, root)
            parent[key] = copy.deepcopy(other[at])
        else:
            parent[key] = _other_value(rng, parent[key])
    return root[0]


def _thawed(tree):
    if isinstance(tree, dict):
        return {key: _thawed(value) for key, value in tree.items()}
    return [_thawed(item) for item in tree] if isinstance(tree, list | tuple) else tree


def _some_place(rng, root):
    parent, key = root, 0
    while isinstance(node := parent[key], dict | list) and node:
        if rng.random() < (0.01 if parent is root else 0.1):
            break
        parent, key = node, rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    return parent, key


def _other_value(rng, value):
    if rng.random() < 0.7:  # of the same type, which gets past the first check
        match value:
            case bool():
                return not value
            case int():
                near = [value - 1, value + 1, 2 * value, value // 2, -value, -1]
                return min(max(rng.choice(rng.choice((near, EDGES))), -(1 << 63)), EDGES[-1])
            case float():
                return rng.choice(_FLOATS)
            case str():
                return _other_text(rng, value)
            case bytes():
                return damage_bytes(rng, value)
    return copy.deepcopy(rng.choice(rng.choice((EDGES, _FLOATS, _TEXTS, _OTHERS, _OTHERS))))


def _other_text(rng, text):
    at, odd = rng.randrange(len(text) + 1), rng.choice(_TEXTS)
    return rng.choice((odd, text[:at], text[:at] + odd + text[at:], text.upper(), 2 * text))
