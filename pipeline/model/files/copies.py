"""What --quant makes of a matrix, and the copies on disk that spare later starts that work.

quantised/MODEL/about.json         {"version": 1, "name": ..., "source": ...}
quantised/MODEL/TENSOR.TYPE.KEY    the quantised rows, and then their SHA-256

KEY covers all that the rows were made from, so a model that has changed gets a new copy.
"""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gguf import GGMLQuantizationType, quants

from pipeline.errors import InputError
from pipeline.kernels.block_types import FLOAT_TYPES
from pipeline.kernels.interface import Bytes
from pipeline.model.config import EMBEDDING, OUTPUT
from pipeline.options import shown_size
from pipeline.system.cache import cache_folder, key_for, write_atomically
from pipeline.system.files import replacing

from .blob import TensorInfo, read_range
from .digests import span_digests
from .tensor import Tensor, in_file, row_bytes

log = logging.getLogger(__name__)

VERSION = 1
# These keep 8 bits under any --quant, as the embedding and the output matrix do. The last two are
# small, and an error in them lasts.
_SENSITIVE = "attn_k_b.weight", "attn_v_b.weight", "ssm_beta.weight", "ssm_alpha.weight"
_NEVER = "ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight", "conv1d.weight", "norm.weight", ".bias"
_ABOUT = "about.json"
_DIGEST_BYTES = 32
_VALUES_AT_A_TIME = 1 << 18
_LEFT_FREE = 2 << 30  # of the disk


def loaded_type(name: str, tensor: Tensor, quant: str | None) -> str:
    """The type that a tensor has in memory."""
    if tensor.type not in FLOAT_TYPES or not (quant or tensor.widened):
        return tensor.type
    if len(tensor.shape) < 2 or name.endswith(_NEVER) or not name.endswith(".weight"):
        return tensor.type
    if tensor.shape[-1] % 32:
        return "BF16" if tensor.widened else tensor.type
    sensitive = name == OUTPUT or name.endswith((EMBEDDING, *_SENSITIVE))
    return quant.upper() if quant and not sensitive else "Q8_0"


def converted(tensor: Tensor, kind: str) -> Tensor:
    """The tensor in another type. Its rows are converted as they are read."""

    def read(start: int, stop: int) -> Bytes:
        return quants.quantize(tensor.read_floats(start, stop), GGMLQuantizationType[kind])

    if kind == tensor.type:
        return tensor
    return replace(tensor, type=kind, read=read, widened=False, is_converted=True)


def stored_size(tensor: Tensor) -> int:
    return tensor.height * row_bytes(tensor.type, tensor.shape[-1])


class Copies:
    """One model's quantised matrices on disk. Processes may share them."""

    def __init__(self, name: str, source: str, cache_dir: str | None) -> None:
        self._about = json.dumps({"version": VERSION, "name": name, "source": source}).encode()
        self._folder = cache_folder("quantised", cache_dir) / key_for(name, source)
        self._sound: set[Path] = set()
        self._can_write = True

    def path(self, name: str, kind: str, origin: object) -> Path:
        return self._folder / f"{name}.{kind}.{key_for(VERSION, origin)}"

    def find(self, path: Path, tensor: Tensor) -> Tensor | None:
        """The copy of a converted tensor, if it is there and sound."""
        size = stored_size(tensor)
        if not path.exists() or not (path in self._sound or _matches_its_digest(path, size)):
            return None
        self._sound.add(path)
        copy = in_file(tensor.label, path, TensorInfo(tensor.type, tensor.shape, 0, size))
        return replace(tensor, read=copy.read)

    def write(self, path: Path, tensor: Tensor, advance: Callable[[int], None]) -> None:
        """If that cannot be done, it says so, and tries no further matrix."""
        if not self._can_write:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if (free := shutil.disk_usage(self._folder).free) < stored_size(tensor) + _LEFT_FREE:
                raise OSError(0, f"only {shown_size(free)} is free")
            if not (self._folder / _ABOUT).exists():
                write_atomically(self._folder / _ABOUT, self._about)
            digest, step = hashlib.sha256(), max(_VALUES_AT_A_TIME // tensor.shape[-1], 1)
            with replacing(path) as file:
                for start in range(0, tensor.height, step):
                    data = tensor.read(start, min(start + step, tensor.height)).tobytes()
                    file.write(data)
                    digest.update(data)
                    advance(len(data))
                file.write(digest.digest())
            self._sound.add(path)
            for outdated in set(self._folder.glob(f"{path.stem}.*")) - {path}:
                outdated.unlink(missing_ok=True)
        except OSError as error:
            self._can_write = False
            log.warning(
                "Cannot keep the quantised weights in %s (%s), so the next start makes them again.",
                *(self._folder, error.strerror),
            )


def _matches_its_digest(path: Path, size: int) -> bool:
    with suppress(InputError):  # it is cut off, or cannot be read
        stated = read_range(path, size, _DIGEST_BYTES).tobytes().hex()
        if span_digests(path, [(0, size)])[0, size] == stated:
            return True
    log.warning("%s is damaged, and is made again", path)
    with suppress(OSError):
        path.unlink()
    return False


class KeptCopy(NamedTuple):
    """All the quantised matrices of one model."""

    name: str  # as -m gave it, or a file's stem
    source: str  # the hub repository or the folder
    folder: Path
    bytes: int
    modified: float


def kept_copies(cache_dir: str | None) -> list[KeptCopy]:
    found = []
    for about in sorted(cache_folder("quantised", cache_dir).glob(f"*/{_ABOUT}")):
        with suppress(OSError, ValueError, LookupError, TypeError):  # removed just now, or damaged
            values, files = json.loads(about.read_bytes()), list(about.parent.iterdir())
            size, modified = sum(one.stat().st_size for one in files), about.parent.stat().st_mtime
            names = str(values["name"]), str(values["source"])
            found.append(KeptCopy(*names, about.parent, size, modified))
    return found
