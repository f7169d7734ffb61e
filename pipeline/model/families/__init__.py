"""The model families. Each module here lists its `READERS`, and is found by being here."""

import importlib
import pkgutil
from functools import cache
from typing import Any, TypeVar

from pipeline.errors import InputError
from pipeline.model.files.reader import Reader
from pipeline.model.files.settings import Settings

Kind = TypeVar("Kind", bound=Reader[Any])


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
    raise InputError(
        f"{settings.label} has the unsupported architecture {name!r:.80}. "
        f"Supported: {', '.join(sorted({reader.name for reader in readers}))}."
    )
