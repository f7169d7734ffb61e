"""The models that a server offers, and which of them a request's `model` means."""

import difflib
import os
from collections.abc import Mapping
from typing import Any

from pipeline.cluster.head.coordinator import PresetInfo
from pipeline.cluster.rank.admin import alias_of
from pipeline.errors import InputError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.options import flag
from pipeline.params import ContextParams, SamplingParams
from pipeline.params.serve import PresetParams

from .errors import ApiError
from .presets import Preset, read_presets


class Catalogue:
    """The presets by alias, and the one that is loaded first.

    `options` and `sampling` are those of the command line. Bad ones raise InputError.
    """

    def __init__(
        self, options: Mapping[str, Any], params: PresetParams, sampling: Mapping[str, Any]
    ) -> None:
        SamplingParams.of(**sampling)
        ContextParams.of(**({"model": "any"} | dict(options)))  # so that no preset is blamed
        self.has_presets = bool(params.models_preset)
        self._falls_back = params.model_fallback or not self.has_presets
        self.presets: dict[str, Preset] = {}
        if params.models_preset:
            for name in filter(options.get, ("trace", "dump_folder")):
                raise InputError(f"{flag(name)} records one model, so it conflicts with presets")
            found = read_presets(params.models_preset, {**options, **sampling})
            self.presets = {preset.alias: preset for preset in found}
        self.first = self._first(options, sampling)

    def preset_info(self, preset: Preset) -> PresetInfo:
        return PresetInfo(preset.alias, tuple(self.presets) if self.has_presets else ())

    def resolve(self, name: str | None) -> tuple[Preset | None, bool]:
        """The preset, or None for whichever is loaded, and whether that is a fallback."""
        if not name:
            return None, False
        if preset := self.presets.get(name):
            return preset, False
        if not self.first.where and name == self.first.params.model:
            return self.first, False
        if self._falls_back:
            return None, True
        close = difflib.get_close_matches(name[:200], self.presets, 1)
        advice = f"try {close[0]!r}" if close else "/v1/models lists them"
        raise ApiError(
            404, f"there is no model {name[:200]!r}; {advice}", "model_not_found", "model"
        )

    def _first(self, options: Mapping[str, Any], sampling: Mapping[str, Any]) -> Preset:
        """-m is an alias, or a model that joins the presets."""
        presets, model = list(self.presets.values()), options.get("model")
        if presets and not model:
            return next((preset for preset in presets if preset.is_first), presets[0])
        if model in self.presets:
            return self.presets[model]
        params = ContextParams.of(**options)
        alias = alias_of(open_checkpoint(params.model).name)
        if namesake := self.presets.get(alias):
            if not _same_file(namesake.params.model, params.model):
                raise InputError(f"{namesake.where}: [{alias}] is also the name of -m's model")
            return namesake
        own = Preset(alias, params, sampling)
        self.presets = {alias: own} | self.presets
        return own


def _same_file(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)
