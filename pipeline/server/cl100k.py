"""Text from the token ids of OpenAI's embedding models, which LangChain sends by default.

The server downloads nothing for this. It reads the vocabulary that tiktoken has cached.
"""

import base64
import hashlib
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from pipeline.system.cache import cache_folder, load_record, save_record

from .responses import invalid

MODELS = "text-embedding-ada-002", "text-embedding-3-small", "text-embedding-3-large"
ADVICE = "Send text, as LangChain does with check_embedding_ctx_length=False"
_FILE = "9b5ad71b2ce5302211f9c61530b329a4922fc6a4"  # tiktoken's name for it
_SHA256 = "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7"
_MOST_BYTES = 1 << 21


def text_bytes(ids: Sequence[int]) -> int:
    pieces = _pieces()
    if not all(0 <= one < len(pieces) for one in ids):
        raise invalid("input", f"has an id that OpenAI's cl100k_base lacks. {ADVICE}")
    return sum(len(pieces[one]) for one in ids)


def decode(ids: Sequence[int]) -> str:
    """For ids that `text_bytes` has passed. A client may have split a text within a character."""
    return b"".join(map(_pieces().__getitem__, ids)).decode(errors="replace")


@cache
def _pieces() -> list[bytes]:
    """A copy is kept, since tiktoken's own is in a temporary folder."""
    record = cache_folder("vocabularies") / "cl100k_base"
    if not (data := load_record(record)):
        save_record(record, data := _from_tiktoken())
    return [base64.b64decode(line.partition(b" ")[0]) for line in data.splitlines()]


def _from_tiktoken() -> bytes:
    named = map(os.environ.get, ("TIKTOKEN_CACHE_DIR", "DATA_GYM_CACHE_DIR"))
    for folder in filter(None, (*named, os.path.join(tempfile.gettempdir(), "data-gym-cache"))):
        with suppress(OSError):
            path = Path(folder, _FILE)
            data = (
                path.read_bytes() if path.is_file() and path.stat().st_size < _MOST_BYTES else b""
            )
            if hashlib.sha256(data).hexdigest() == _SHA256:
                return data
    raise invalid(
        "input",
        f"is in OpenAI's token ids, and this server lacks their vocabulary. {ADVICE}, or have "
        'tiktoken.get_encoding("cl100k_base") run once on the server\'s machine',
    )
