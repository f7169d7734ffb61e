"""The options that let a server choose among several models."""

from dataclasses import dataclass

from pipeline.options import Params, option, path, switch


# fmt: off
@dataclass(frozen=True, kw_only=True)
class PresetParams(Params):
    """Where the presets are, and what a request for an unknown model gets."""

    models_preset: str | None = option(
        None, path, "FILE|DIR", "INI files that name the models which a request may ask for",
        "presets")
    model_fallback: bool = option(
        False, switch, "", "answer a request for an unknown model with the current one", "presets")
# fmt: on
