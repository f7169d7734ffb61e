"""The model families. Each module here lists its `READERS`, and is found by being here."""

import importlib
import pkgutil
from functools import cache
from typing import Any, TypeVar

from pipeline.errors import EncoderModelError, InputError
from pipeline.model.files.reader import Reader
from pipeline.model.files.settings import Settings

Kind = TypeVar("Kind", bound=Reader[Any])

ENCODERS = "bert", "camembert", "roberta", "xlm-roberta"  # which pipeline/model/encoder/ runs


@cache
def all_readers() -> tuple[Reader[Any], ...]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    return tuple(reader for module in modules for reader in getattr(module, "READERS", ()))


def find_reader(kind: type[Kind], name: object, settings: Settings) -> Kind:
    readers = [reader for reader in all_readers() if isinstance(reader, kind)]
    for reader in sorted(readers, key=lambda reader: reader.when is None):
        if reader.name == name and (reader.when is None or reader.when(settings)):
            return reader
    if name in ENCODERS:
        raise EncoderModelError(
            f"{settings.label} is an encoder ({name}): it embeds or reranks, and writes no text. "
            "Serve it with --serve, alone or as --encoder beside a chat model."
        )
    raise InputError(
        f"{settings.label} has the unsupported architecture {name!r:.80}. "
        f"Supported: {', '.join(sorted({reader.name for reader in readers}))}."
    )
