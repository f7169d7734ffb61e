"""How text is cut into words before byte-level BPE. GGUF names the rule but does not hold it."""

import logging
from dataclasses import dataclass

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from pipeline.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SplitRule:
    """One named way to cut text into words, with the tokenizer's settings that go with it."""

    patterns: tuple[str, ...]  # applied in turn; each match and each gap becomes a word
    nfc: bool = False  # compose accents first, as the model's tokenizer.json does
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    adds_bos: bool = False  # for files that do not say

    def tokenizer(self, ids: dict[str, int], merges: list[tuple[str, str]]) -> Tokenizer:
        backend = Tokenizer(models.BPE(ids, merges, ignore_merges=self.whole_words))
        if self.nfc:
            backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = self.pre_tokenizer()
        return backend

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        return pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
            + [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
        )


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"

_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN35 = (
    rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"  # digits in threes, from the right
_TEKKEN_NUM3 = rf"{_CASED_WORD}|{_THOUSANDS}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_GPT4O = rf"(?:{_CASED_WORD}){_CONTRACTION}?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_KIMI_WORD = _CASED_WORD.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]")
_KIMI = rf"\p{{Han}}+|(?:{_KIMI_WORD}){_CONTRACTION}?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_FALCON = (r"[\p{P}$+<=>^~|`]+", _GPT2, r"[0-9]{3}")

_DEEPSEEK_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# DeepSeek LLM lists its cased letters one range at a time, and no Unicode class equals the list.
_DEEPSEEK_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134"
    "\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee"
    "\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f"
    "\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_DEEPSEEK_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_ASIAN,
    r"\p{N}+",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, r"\p{N}")
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)

SPLIT_RULES = {
    name: rule
    for names, rule in {
        "gpt-2 phi-2": SplitRule((_GPT2,)),
        "mpt olmo": SplitRule((_GPT2,), nfc=True),
        "smollm starcoder refact": SplitRule((r"\p{N}", _GPT2)),
        "command-r": SplitRule((r"\p{N}", _GPT2), nfc=True),
        "llama-bpe llama3 llama-v3 falcon3 lfm2": SplitRule(
            (_LLAMA3,), whole_words=True, adds_bos=True
        ),
        "dbrx": SplitRule((_LLAMA3,)),
        "glm4 glm5 smaug-bpe": SplitRule((_LLAMA3,), whole_words=True),  # the last is SmolLM3's too
        "kimi-k2": SplitRule((_KIMI,), whole_words=True),
        "qwen2 deepseek-r1-qwen": SplitRule((_QWEN2,), nfc=True),
        "hunyuan": SplitRule((_QWEN2,)),
        "qwen35": SplitRule((_QWEN35,)),  # its public test cases keep accents apart
        "tekken pixtral": SplitRule((_TEKKEN,), whole_words=True, adds_bos=True),
        "tekken-num3": SplitRule((_TEKKEN_NUM3,), whole_words=True, adds_bos=True),
        "minimax-m2": SplitRule((_GPT4O,)),
        "gpt-4o llama4": SplitRule((_GPT4O,), whole_words=True),
        "falcon": SplitRule(_FALCON),
        "deepseek-llm": SplitRule(_DEEPSEEK_LLM),
        "deepseek-coder": SplitRule(_DEEPSEEK_CODER),
        "deepseek-v3 hunyuan-dense joyai-llm": SplitRule(_DEEPSEEK_V3),  # the last is V4's too
    }.items()
    for name in names.split()
}


def split_rule(name: str) -> SplitRule:
    """The rule for a value of `tokenizer.ggml.pre`, where "" and "default" name none."""
    if name in ("", "default"):
        logger.warning(
            "the GGUF file names no splitting rule (tokenizer.ggml.pre), so GPT-2's is used; "
            "if the model was trained with another its output will be worse: convert it again"
        )
        return SPLIT_RULES["gpt-2"]
    if name not in SPLIT_RULES:
        raise InputError(
            f"its splitting rule '{name}' (tokenizer.ggml.pre) is not supported; "
            f"these are: {', '.join(sorted(SPLIT_RULES))}"
        )
    return SPLIT_RULES[name]
