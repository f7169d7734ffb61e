"""Where a model's files come from: the interface, and its version for a local folder."""

from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath
from typing import Protocol

from pipeline.errors import InputError

from .blob import Blob, explain_os_errors, local_blob

# A folder needs one of these.
VOCABULARY_FILES = "tokenizer.json", "tekken.json", "tokenizer.model", "tiktoken.model"


class HubUnreachable(InputError):
    """No network, offline mode, or a hub that is down."""


class Source(Protocol):
    """A folder or a hub repository. File names are relative to it, with forward slashes."""

    @property
    def label(self) -> str:
        """For messages."""

    @property
    def whole(self) -> "Source":
        """The hub repository of which it is a folder, or else itself."""

    def files(self) -> Collection[str]:
        """The files that it is known to have."""

    def on_disk(self, filename: str) -> Path | None:
        """The file, if it is here already."""

    def fetch(self, filename: str) -> Path | None:
        """The file, downloaded if need be. None when the source does not have it."""

    def peek(self, filename: str) -> Blob | None:
        """The file, for the sake of its header, with no download. None when out of reach."""

    def sha256(self, filename: str) -> str | None:
        """The file's digest as the source publishes it, if it does."""


def stays_inside(filename: str) -> bool:
    """Whether a name, perhaps from a model's own index, cannot lead out of the model's folder."""
    path = PurePosixPath(filename)
    return bool(path.parts) and not (
        path.is_absolute() or ".." in path.parts or set(filename) & set("\\:\0")
    )


class Folder:
    """The Source of a model whose files are in a local folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.label = str(path)

    @property
    def whole(self) -> "Folder":
        return self

    def files(self) -> Collection[str]:
        with explain_os_errors(self.path):
            return sorted(entry.name for entry in self.path.iterdir() if entry.is_file())

    def on_disk(self, filename: str) -> Path | None:
        path = self.path / filename
        with explain_os_errors(path):
            return path if path.is_file() else None

    def fetch(self, filename: str) -> Path | None:
        return self.on_disk(filename)

    def peek(self, filename: str) -> Blob | None:
        path = self.on_disk(filename)
        return local_blob(path) if path else None

    def sha256(self, filename: str) -> str | None:
        return None


def holding(source: Source, is_wanted: Callable[[str], object]) -> Source:
    """A repository with a folder for each quantisation keeps their side files outside those."""
    return source if any(map(is_wanted, source.files())) else source.whole


def missing_file(source: Source, filename: str, why: str) -> InputError:
    return InputError(f"{source.label} lacks {filename}, which holds {why}. Fetch that file.")
