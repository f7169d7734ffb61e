"""Text to token ids and back, and chat templates, from a model folder or a bare GGUF file."""

from pipeline.errors import InputError
from pipeline.model.checkpoint import Checkpoint

from .from_folder import tokenizer_from_folder
from .from_gguf import tokenizer_from_gguf
from .harmony import with_harmony
from .interface import Tokenizer

__all__ = ["Tokenizer", "load_tokenizer"]


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """The tokenizer that comes with a model."""
    embeddings = checkpoint.config.vocabulary
    try:
        if checkpoint.gguf_metadata is not None:
            return with_harmony(tokenizer_from_gguf(checkpoint.gguf_metadata, embeddings))
        return with_harmony(tokenizer_from_folder(checkpoint.side_file, embeddings))
    except InputError as error:
        raise InputError(f"cannot load the tokenizer of {checkpoint.name}: {error}") from error
