"""The tokenizers of text encoders, which need no way back from ids to text."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from pipeline.errors import InputError
from pipeline.model.files.blob import explain_os_errors
from pipeline.model.files.settings import Settings
from pipeline.model.files.source import Source, missing_file
from pipeline.model.tokenizer.vocabulary import Piece

from .pooler import settings_in

_SPACE = "▁"


class Framing(NamedTuple):
    """Texts to ids, and the special tokens around one text or two."""

    encode: Callable[[list[str]], list[list[int]]]  # which adds no special token
    prefix: tuple[int, ...]
    suffix: tuple[int, ...]
    between: tuple[int, ...] = ()


def framing_from_folder(source: Source) -> Framing:
    if path := source.fetch("tokenizer.json"):
        with explain_os_errors(path):
            data = path.read_bytes()
        backend = _built(
            lambda: tokenizers.Tokenizer.from_str(data.decode(json.detect_encoding(data))), path
        )
        backend.no_truncation()
        backend.no_padding()
        return _as_its_template_says(backend)
    if not (path := source.fetch("vocab.txt")):
        raise missing_file(source, "tokenizer.json", "the vocabulary")
    keys = settings_in(source, "tokenizer_config.json")
    ids = _built(lambda: models.WordPiece.read_file(str(path)), path)
    if not ids.keys() >= {"[UNK]", "[CLS]", "[SEP]"}:
        raise InputError(f"{path} lacks [UNK], [CLS] or [SEP]. Fetch the model's tokenizer.json.")
    backend = _word_pieces(ids, "[UNK]", keys.get("do_lower_case", True), keys.get("strip_accents"))
    names = "[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]"
    backend.add_special_tokens([name for name in names if name in ids])
    return _framing(backend, (ids["[CLS]"],), (ids["[SEP]"],), (ids["[SEP]"],))


def framing_from_gguf(metadata: Mapping[str, Any], label: str) -> Framing:
    """WordPiece, which GGUF calls `bert`, or SentencePiece's unigrams, which it calls `t5`."""
    keys = Settings(metadata, label, "tokenizer.ggml.")
    keys.expect("model", ("bert", "t5"), "another kind of tokenizer than WordPiece or unigrams")
    names, types = keys.get("tokens"), keys.get("token_type")
    if not (isinstance(names, list) and isinstance(types, list) and len(names) == len(types) > 0):
        raise keys.invalid("tokens", "a list with a token_type for each")
    is_bert, last = keys.get("model") == "bert", len(names) - 1

    def special(usual: int, *roles: str) -> int:
        role = next((r for r in roles if keys.get(f"{r}_token_id") is not None), roles[0])
        return keys.integer(f"{role}_token_id", usual, low=0, high=last)

    unknown = special(100 if is_bert else 3, "unknown")
    first = special(101 if is_bert else 0, "cls", "bos")
    end = special(102 if is_bert else 2, "seperator", "eos")  # so spelt
    kinds = Piece.CONTROL, Piece.UNKNOWN
    controls = {name for name, kind in zip(names, types, strict=True) if kind in kinds}

    def build() -> tokenizers.Tokenizer:
        if is_bert:  # a piece that starts a word has a space, and the others have lost their ##
            own = (n if n in controls else n[1:] if n[:1] == _SPACE else f"##{n}" for n in names)
            ids = {name: token for token, name in enumerate(own)}
            lowers = keys.get("normalizer.lowercase", True)
            backend = _word_pieces(
                ids, names[unknown], lowers, keys.get("normalizer.strip_accents")
            )
        else:
            pieces = list(zip(names, keys.get("scores"), strict=True))
            backend = tokenizers.Tokenizer(models.Unigram(pieces, unknown))
            if table := keys.get("precompiled_charsmap"):
                backend.normalizer = normalizers.Precompiled(bytes(byte & 255 for byte in table))
            backend.pre_tokenizer = pre_tokenizers.Sequence(
                [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(_SPACE)]
            )
        backend.add_special_tokens(sorted(controls))
        return backend

    return _framing(_built(build, label), (first,), (end,), (end,) if is_bert else (end, end))


def _built(build: Callable[[], Any], label: object) -> Any:
    try:
        return build()
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the library may panic, which is no Exception
        raise InputError(f"the tokenizer in {label} is not valid: {error}") from error


def _word_pieces(
    ids: dict[str, int], unknown: str, lowers: object, strips: object
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=bool(lowers), strip_accents=bool(lowers if strips is None else strips)
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return backend


def _as_its_template_says(backend: tokenizers.Tokenizer) -> Framing:
    probe = tokenizers.Tokenizer(models.WordLevel({"a": 0}, "a"))
    pair = backend.post_process(probe.encode("a"), probe.encode("a"))
    first, second = (at for at, special in enumerate(pair.special_tokens_mask) if not special)
    ids = tuple(pair.ids)
    return _framing(backend, ids[:first], ids[second + 1 :], ids[first + 1 : second])


def _framing(backend: tokenizers.Tokenizer, *around: tuple[int, ...]) -> Framing:
    def encode(texts: list[str]) -> list[list[int]]:
        try:
            return [one.ids for one in backend.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"the model's tokenizer cannot encode the text: {error}") from error

    return Framing(encode, *around)
