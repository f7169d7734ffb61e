"""pipeline-run's cache folder, which holds only what can be computed or fetched again.

A record is its SHA-256 followed by its content, so a damaged one reads as absent.
"""

import functools
import hashlib
import logging
import os
from pathlib import Path

import platformdirs

from .files import replacing

FORMAT_VERSION = 1
_CHECKSUM_BYTES = 32

logger = logging.getLogger(__name__)


def cache_folder(kind: str, root: str | None = None) -> Path:
    root = root or os.environ.get("PIPELINE_CACHE_DIR")
    root = os.path.expanduser(root or platformdirs.user_cache_dir("pipeline-run"))
    return Path(root).absolute() / f"v{FORMAT_VERSION}" / kind


def key_for(*parts: object) -> str:
    """A file name that stands for `parts`."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def load_record(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return content if hashlib.sha256(content).digest() == checksum else None


def save_record(path: Path, content: bytes) -> bool:
    return write_atomically(path, hashlib.sha256(content).digest() + content)


def write_atomically(path: Path, content: bytes) -> bool:
    """Write a file that other processes see whole or not at all. Returns False if that fails."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(content)
    except OSError as error:
        _warn_unwritable(path.parent, error.strerror)
        return False
    return True


@functools.cache
def _warn_unwritable(folder: Path, cause: str | None) -> None:
    logger.warning(
        "Cannot write to the cache in %s (%s), so the next start repeats this work.", folder, cause
    )
