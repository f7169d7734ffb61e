"""The keys of GGUF metadata that most families share."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from pipeline.model.config import BlockConfig, ModelConfig
from pipeline.model.config.attention import AttentionConfig
from pipeline.model.config.feed_forward import MlpConfig

from .settings import MAX_LAYERS, Settings, rope_from_gguf, supported_context


@dataclass(frozen=True)
class GgufKeys(Settings):
    """Reads the parts of a config from GGUF metadata.

    Keys go without the architecture's name. Keyword arguments replace fields of a result.
    """

    embedding_rows: int = 0  # 0 when the embedding is in a part that this rank does not have

    @property
    def layers(self) -> int:
        drafts = self.draft_layers
        return self.integer("block_count", low=drafts + 1, high=MAX_LAYERS) - drafts

    @property
    def draft_layers(self) -> int:
        """Layers after the model's own that predict further tokens. They are no part of it."""
        return self.integer("nextn_predict_layers", 0, low=0, high=MAX_LAYERS)

    @property
    def hidden(self) -> int:
        return self.integer("embedding_length")

    @property
    def context(self) -> int:
        """The context that the file states, before any rope scaling."""
        return self.integer("context_length")

    def attention(self, **changes: Any) -> AttentionConfig:
        """Biases are there if their tensors are."""
        heads = changes.get("heads") or self.integer("attention.head_count")
        kv_heads = changes.get("kv_heads") or self.integer("attention.head_count_kv", heads)
        dim = changes.get("head_dim") or self.integer("attention.key_length", self.hidden // heads)
        self.check_heads(heads, kv_heads, dim)
        self.expect("attention.value_length", (dim,), "keys and values of different lengths")
        usual = AttentionConfig(
            heads,
            kv_heads,
            dim,
            dim**-0.5,
            changes["rope"] if "rope" in changes else rope_from_gguf(self, self.context, dim),
            qkv_bias=any(f"attn_{name}.bias" in self.tensors for name in "qkv"),
            output_bias="attn_output.bias" in self.tensors,
        )
        return replace(usual, **changes)

    def mlp(self, **changes: Any) -> MlpConfig:
        return MlpConfig(self.integer("feed_forward_length"), **changes)

    def windows(self, period: int = 0, usual: int = 0) -> list[int]:
        """Each layer's window. Unless the file has a pattern, every `period`th layer has none."""
        window = self.integer("attention.sliding_window", usual, low=0)
        key, layers = "attention.sliding_window_pattern", self.layers
        pattern = self.get(key, period)
        if type(pattern) is int:
            pattern = [not pattern or (layer + 1) % pattern for layer in range(layers)]
        if not isinstance(pattern, list) or len(pattern) != layers:
            raise self.invalid(key, f"a list of {layers} flags")
        return [window if slides else 0 for slides in pattern]

    def counts_by_layer(self, key: str) -> list[int]:
        """A count or a flag for each layer that is run. A single one stands for all."""
        counts, stated = self.get(key), self.layers + self.draft_layers
        if not isinstance(counts, list):
            counts = [counts] * stated
        if len(counts) != stated or not all(isinstance(n, int) and n >= 0 for n in counts):
            raise self.invalid(key, f"a list of {stated} whole numbers or flags")
        return counts[: self.layers]

    def model(self, blocks: Iterable[BlockConfig], **changes: Any) -> ModelConfig:
        blocks, context = tuple(blocks), self.context
        self.expect("attention.causal", (True,), "bidirectional attention")
        self.expect_unless_read("expert_count", (0,), "a mixture of experts")
        self.expect_unless_read(
            "hidden_activation", ("silu", "swish"), "an activation other than SiLU"
        )
        for key in ("embedding_scale", "residual_scale", "logit_scale"):
            self.expect_unless_read(key, (0, 1), "scaled activations")
        for key in ("attn_logit_softcapping", "final_logit_softcapping"):
            self.expect_unless_read(key, (0,), "soft-capping")
        self.expect_unless_read("attention.temperature_scale", (0,), "queries scaled by position")
        if any(".hadamard." in key for key in self.values):  # no tensor's name or shape shows it
            raise self.unsupported("weights with a Hadamard rotation folded in")
        usual = ModelConfig(
            architecture=self.prefix.removesuffix("."),
            hidden=self.hidden,
            vocabulary=self.embedding_rows or self._stated_vocabulary(),
            context=supported_context(context, blocks),
            norm_eps=changes.get("norm_eps") or self.decimal("attention.layer_norm_rms_epsilon"),
            blocks=blocks,
        )
        return replace(usual, **changes)

    def _stated_vocabulary(self) -> int:
        # The converter pads the list of tokens to the embedding's rows.
        tokens = None if self.get("vocab_size") else self.values.get("tokenizer.ggml.tokens")
        return self.integer("vocab_size", len(tokens) if isinstance(tokens, list) else None)
