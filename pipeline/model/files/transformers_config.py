"""The keys of config.json that most families share, read as transformers reads them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pipeline.model.config import BlockConfig, ModelConfig
from pipeline.model.config.attention import AttentionConfig
from pipeline.model.config.feed_forward import MlpConfig

from .settings import MAX_LAYERS, Settings, rope_from_json, supported_context


class JsonKeys(Settings):
    """Reads the parts of a config from config.json. Keyword arguments replace a result's fields."""

    @property
    def layers(self) -> int:
        return self.integer("num_hidden_layers", high=MAX_LAYERS)

    @property
    def draft_layers(self) -> int:
        """Layers after the model's own that predict further tokens. They are no part of it."""
        return self.integer("num_nextn_predict_layers", 0, low=0, high=MAX_LAYERS)

    @property
    def hidden(self) -> int:
        return self.integer("hidden_size")

    @property
    def context(self) -> int:
        """The context that the file states, before any rope scaling."""
        return self.integer("max_position_embeddings")

    def attention(self, **changes: Any) -> AttentionConfig:
        heads = self.integer("num_attention_heads")
        kv_heads = self.integer("num_key_value_heads", heads)
        head_dim = self.integer("head_dim", self.hidden // heads)
        self.check_heads(heads, kv_heads, head_dim)
        rope = changes["rope"] if "rope" in changes else rope_from_json(self, self.context)
        bias = bool(self.get("attention_bias"))
        usual = AttentionConfig(
            heads, kv_heads, head_dim, head_dim**-0.5, rope, qkv_bias=bias, output_bias=bias
        )
        return replace(usual, **changes)

    def mlp(self, **changes: Any) -> MlpConfig:
        return MlpConfig(self.integer("intermediate_size"), **changes)

    def layer_types(self, *allowed: str, key: str = "layer_types") -> list[str] | None:
        kinds = self.get(key)
        if kinds is None:
            return None
        if not isinstance(kinds, list) or len(kinds) != self.layers:
            raise self.invalid(key, f"a list of {self.layers} names")
        for kind in kinds:
            if kind not in allowed:
                raise self.unsupported(f"the layer type {kind!r:.40}")
        return kinds

    def windows(self, slides: Iterable[bool] | None = None) -> list[int]:
        """Each layer's window. `layer_types` says which slide; failing that `slides`, or all do."""
        window = self.integer("sliding_window", 0, low=0)
        if kinds := self.layer_types("full_attention", "sliding_attention"):
            slides = (kind == "sliding_attention" for kind in kinds)
        return [window] * self.layers if slides is None else [window * flag for flag in slides]

    def model(self, blocks: Iterable[BlockConfig], **changes: Any) -> ModelConfig:
        blocks, context = tuple(blocks), self.context
        self.expect_unless_read("hidden_act", ("silu", "swish"), "an activation other than SiLU")
        self.expect_unless_read("mlp_bias", (False,), "MLP biases")
        self.expect("is_causal", (True,), "bidirectional attention")
        usual = ModelConfig(
            architecture=self.get("model_type"),
            hidden=self.hidden,
            vocabulary=self.integer("vocab_size"),
            context=supported_context(context, blocks),
            norm_eps=self.number("rms_norm_eps", 1e-6),
            blocks=blocks,
        )
        return replace(usual, **changes)
