"""A vocabulary run by the `tokenizers` library: any tokenizer.json, and GGUF's byte-level BPE."""

import logging

import tokenizers

from pipeline.errors import InputError
from pipeline.model.tokenizer.spelling import BYTE_OF_LETTER, byte_level_bytes, sentencepiece_bytes

logger = logging.getLogger(__name__)


class TokenizersVocabulary:
    def __init__(
        self, backend: tokenizers.Tokenizer, byte_level: bool, outputs: dict[int, bytes]
    ) -> None:
        """`outputs` holds the bytes of ids that the backend would get wrong."""
        added = backend.get_added_tokens_decoder()
        self._backend = backend
        self._added_ids = {entry.content: token for token, entry in added.items()}
        self._spell = byte_level_bytes if byte_level else sentencepiece_bytes
        # An added token is matched against the text itself, so it is never in byte-level spelling.
        spell_added = str.encode if byte_level else sentencepiece_bytes
        self._outputs = outputs | {
            token: b"" if entry.special else spell_added(entry.content)
            for token, entry in added.items()
        }
        self._missing_bytes = frozenset(
            byte
            for letter, byte in BYTE_OF_LETTER.items()
            if byte_level and backend.token_to_id(letter) is None
        )

    def encode(self, text: str) -> list[int]:
        # Some vocabularies, SmolLM's among them, lack a few bytes, and BPE passes over those.
        if self._missing_bytes and (lost := self._missing_bytes.intersection(text.encode())):
            names = ", ".join(f"0x{byte:02X}" for byte in sorted(lost))
            logger.warning("the model has no token for these bytes of the text: %s", names)
        try:
            # Unlike `encode`, the batch call releases the GIL and works out no offsets.
            return list(self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"the model's tokenizer cannot encode the text: {error}") from error

    def token_bytes(self, token: int) -> bytes:
        if token in self._outputs:
            return self._outputs[token]
        return self._spell(self._backend.id_to_token(token) or "")

    def added_id(self, name: str) -> int | None:
        return self._added_ids.get(name)

    def name(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""
