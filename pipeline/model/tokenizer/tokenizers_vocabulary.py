"""A vocabulary run by the `tokenizers` library: any tokenizer.json, and GGUF's byte-level BPE."""

import logging
import secrets
from functools import cached_property

import tokenizers

from pipeline.errors import InputError

from .added_tokens import AS_TEXT, AddedTokens, is_tag
from .spelling import BYTE_OF_LETTER, byte_level_bytes, sentencepiece_bytes

logger = logging.getLogger(__name__)

_SEPARATOR = secrets.token_hex(16)  # an added token that no text holds


class TokenizersVocabulary:
    """A Vocabulary over a tokenizer of the `tokenizers` library."""

    def __init__(
        self, backend: tokenizers.Tokenizer, byte_level: bool, outputs: dict[int, bytes]
    ) -> None:
        """`outputs` holds the bytes of ids that the backend would get wrong."""
        added = backend.get_added_tokens_decoder()
        self._backend = backend
        self.added = AddedTokens(added)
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
        if AS_TEXT in text:
            return self.added.encode(text, self._encode_run)
        return self._encode(self._backend, text)

    def _encode_run(self, run: str, is_first: bool) -> list[int]:
        """A later run follows a token, as in the whole text, which decides its space prefix."""
        found = self._encode(self._without_added, run if is_first else _SEPARATOR + run)
        tokens = []
        for token in found[0 if is_first else 1 :]:
            entry = self.added.entries.get(token)
            if entry and (entry.special or is_tag(entry.content)):  # merges have made it
                model = self._backend.model
                tokens += [one.id for letter in self.name(token) for one in model.tokenize(letter)]
            else:
                tokens.append(token)
        return tokens

    @cached_property
    def _without_added(self) -> tokenizers.Tokenizer:
        """It shares the backend's model, and so takes no memory."""
        backend = tokenizers.Tokenizer(self._backend.model)
        backend.normalizer = self._backend.normalizer
        backend.pre_tokenizer = self._backend.pre_tokenizer
        backend.add_tokens([tokenizers.AddedToken(_SEPARATOR, normalized=False)])
        return backend

    def _encode(self, backend: tokenizers.Tokenizer, text: str) -> list[int]:
        # Some vocabularies, SmolLM's among them, lack a few bytes, and BPE passes over those.
        if self._missing_bytes and (lost := self._missing_bytes.intersection(text.encode())):
            self._missing_bytes -= lost  # each is named once, so that no client can fill the log
            names = ", ".join(f"0x{byte:02X}" for byte in sorted(lost))
            logger.warning("the model has no token for these bytes of the text: %s", names)
        try:
            # Unlike `encode`, the batch call releases the GIL and works out no offsets.
            return list(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"the model's tokenizer cannot encode the text: {error}") from error

    def token_bytes(self, token: int) -> bytes:
        if token in self._outputs:
            return self._outputs[token]
        return self._spell(self._backend.id_to_token(token) or "")

    def added_id(self, name: str) -> int | None:
        return self.added.ids.get(name)

    def name(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""
