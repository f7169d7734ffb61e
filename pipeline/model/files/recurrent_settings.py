"""config.json or GGUF metadata -> the sizes of a recurrent mixer, and the layers that have one."""

from pipeline.model.config.recurrent import MAX_SCAN_SIZE, MAX_TAPS

from .gguf_config import GgufKeys
from .settings import Settings


def scan_sizes(
    keys: Settings, heads: str, key_heads: str, key_dim: str, taps: str, *, values: int
) -> tuple[int, int, int, int, int]:
    """`RecurrentConfig`'s first fields, from the names of four settings and the values' width."""
    count, shared, dim = (
        keys.integer(key, high=MAX_SCAN_SIZE) for key in (heads, key_heads, key_dim)
    )
    if count % shared:
        raise keys.invalid(key_heads, f"a divisor of the {count} heads")
    if values % count:
        raise keys.invalid(heads, f"a divisor of the {values} values")
    if values // count > MAX_SCAN_SIZE:
        raise keys.unsupported(f"recurrent heads of more than {MAX_SCAN_SIZE} values")
    return count, shared, dim, values // count, keys.integer(taps, high=MAX_TAPS)


def scan_sizes_from_gguf(keys: Settings) -> tuple[int, int, int, int, int]:
    names = "ssm.time_step_rank", "ssm.group_count", "ssm.state_size", "ssm.conv_kernel"
    return scan_sizes(keys, *names, values=keys.integer("ssm.inner_size"))


def counts_by_layer(keys: GgufKeys, key: str) -> list[int]:
    """A count or a flag for each layer that is run. A single one stands for all."""
    counts, stated = keys.get(key), keys.layers + keys.draft_layers
    if not isinstance(counts, list):
        counts = [counts] * stated
    if len(counts) != stated or not all(isinstance(n, int) and n >= 0 for n in counts):
        raise keys.invalid(key, f"a list of {stated} whole numbers or flags")
    return counts[: keys.layers]
