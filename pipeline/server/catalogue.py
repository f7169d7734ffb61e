"""The models that a server offers: that of -m, those of presets, and the pulled ones."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from pipeline.cluster.head.coordinator import PresetInfo
from pipeline.cluster.rank.admin import alias_of
from pipeline.engine.api.embedding import Encoder
from pipeline.errors import EncoderModelError, InputError, PipelineError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.options import flag
from pipeline.params import ContextParams, SamplingParams
from pipeline.params.serve import PresetParams

from .presets import Preset, file_states, read_presets
from .responses import ApiError

log = logging.getLogger(__name__)


class Catalogue:
    """The models by alias, and the one that is loaded first, if any is.

    `options` and `sampling` are those of the command line. Bad ones raise InputError.
    """

    def __init__(
        self, options: Mapping[str, Any], params: PresetParams, sampling: Mapping[str, Any]
    ) -> None:
        SamplingParams.of(**sampling)
        self.base = ContextParams.of(**({"model": "any"} | dict(options)))  # so no preset is blamed
        self._lora = self.base.lora  # for the model of -m, and no other
        if self._lora and not options.get("model"):
            raise InputError("--lora goes with -m. A preset takes a line lora = FILE")
        self._mmproj = self.base.mmproj  # likewise
        if self._mmproj and not options.get("model"):
            raise InputError("--mmproj goes with -m. A preset takes a line mmproj = FILE")
        self._options = {k: v for k, v in options.items() if k not in ("lora", "mmproj")}
        self._sampling, self._path = sampling, params.models_preset
        is_given = bool(self._path or options.get("model"))
        self.offers_pulled = params.serve_pulled or params.allow_pull or not is_given
        self._has_several = bool(self._path) or self.offers_pulled
        self.always_falls_back = params.model_fallback
        for name in filter(options.get, ("trace", "dump_folder") * self._has_several):
            raise InputError(f"{flag(name)} records one model, so it conflicts with presets")
        self.encoders: dict[str, Encoder] = {}  # by alias. They run beside whichever is loaded
        self._encoder_names: dict[str, str] = {}
        self._own: dict[str, Preset] = {}
        self._pulled: list[Any] = []  # of Pulled, whose module imports the hub's client
        self._states = file_states(self._path) if self._path else None
        self._of_files = self._read_files()
        self.presets = dict(self._of_files)
        self.first: Preset | None = None
        try:
            self.first = self._first() if is_given else None
        except EncoderModelError:
            self._add_encoder(options["model"], is_alone=not self._has_several)
        for model in self.base.encoder:
            self._add_encoder(model)
        self._merge()
        self.rescan()

    @property
    def aliases(self) -> tuple[str, ...]:
        """None on a server of one model."""
        return tuple(self.presets) if self._has_several else ()

    @property
    def offered(self) -> list[str]:
        return [*self.presets, *self.encoders]

    def preset_info(self, preset: Preset) -> PresetInfo:
        return PresetInfo(preset.alias, self.aliases, sampling=preset.sampling)

    def reread(self) -> None:
        """Take in presets that have changed. A faulty file leaves the earlier ones in force."""
        if self._path and (states := file_states(self._path)) != self._states:
            self._states = states
            try:
                self._of_files = self._read_files()
            except InputError as error:
                log.warning("%s. The presets stay as they were.", str(error).removesuffix("."))
            else:
                log.info("read the presets again")
                self._merge()

    def rescan(self) -> None:
        """Look again at what has been pulled. This reads folders, so keep it off the event loop."""
        if self.offers_pulled:
            from pipeline.model.files.pulled import pulled_models

            self._pulled = pulled_models()
            self._merge()

    def adopt(self, preset: Preset) -> None:
        """Offer this in place of -m's model."""
        self.first, self._own = preset, {preset.alias: preset}
        self._merge()

    def size_of(self, alias: str) -> int:
        """The bytes of a pulled model's files, and 0 for any other."""
        return next((one.bytes for one in self._pulled if one.name == alias), 0)

    def encoder_named(self, name: str) -> str | None:
        """Its alias. It also answers to its path or hub id."""
        return self._encoder_names.get(name.lower().removesuffix(":latest"))

    def is_configured(self, name: str) -> bool:
        return name in self._own or name in self._of_files

    def look_up(self, name: str) -> Preset | None:
        if preset := self.presets.get(name):
            return preset
        if self.first and not self.first.where and name == self.first.params.model:
            return self.first
        if self.offers_pulled:
            from pipeline.model.files.pulled import find_pulled

            try:
                found = find_pulled(name[:500], self._pulled)
            except InputError as error:
                raise ApiError(404, str(error), "model_not_found", "model") from None
            return self.presets.get(found.name) if found else None
        return None

    def resolve(self, name: str | None) -> tuple[Preset | None, bool]:
        """The preset, or None for whichever is loaded, and whether that is a fallback."""
        if not name:
            return None, False
        if preset := self.look_up(name):
            return preset, False
        if self.always_falls_back or not self._has_several:
            return None, True
        raise self.unknown(name)

    def unknown(self, name: str) -> ApiError:
        from pipeline.model.files.pulled import closest

        close = closest(name, self.presets)
        advice = f"try {close!r}" if close else "/v1/models lists them"
        if self.offers_pulled:
            advice += ", and the server's owner can add one with pipeline-ctl pull"
        return ApiError(
            404, f"there is no model {name[:200]!r}; {advice}", "model_not_found", "model"
        )

    def _add_encoder(self, model: str, is_alone: bool = False) -> None:
        encoder = Encoder(model, self.base, is_alone)
        alias = alias_of(encoder.name)
        if self.encoder_named(alias) or self.is_configured(alias):
            raise InputError(f"--encoder {model}: another model is also named {alias}")
        self.encoders[alias] = encoder
        self._encoder_names |= {str(name).lower(): alias for name in (model, encoder.name, alias)}

    def _read_files(self) -> dict[str, Preset]:
        found = read_presets(self._path, {**self._options, **self._sampling}) if self._path else []
        return {preset.alias: preset for preset in found}

    def _merge(self) -> None:
        configured = self._own | {k: v for k, v in self._of_files.items() if k not in self._own}
        known, pulled = self.presets, {}
        for name in (one.name for one in self._pulled if one.name not in configured):
            earlier = known.get(name)
            if not earlier or earlier.where:
                params = ContextParams.of(**{**self._options, "model": name})
                earlier = Preset(name, params, self._sampling)
            pulled[name] = earlier
        self.presets = configured | pulled

    def _first(self) -> Preset | None:
        """-m is an alias, or a model that joins the presets. An encoder waits for a request."""
        presets, model = list(self.presets.values()), self._options.get("model")
        if presets and not model:
            return _first_for_the_ring(sorted(presets, key=lambda preset: not preset.is_first))
        if model in self.presets:
            if self._lora:
                raise InputError(f"--lora: -m names the preset [{model}], so put lora = FILE there")
            if self._mmproj:
                raise InputError(f"--mmproj: -m names the preset [{model}], so put it there")
            return _first_for_the_ring([self.presets[model]])
        params = ContextParams.of(**self._options, lora=self._lora, mmproj=self._mmproj)
        alias = alias_of(open_checkpoint(params.model).name)
        if namesake := self.presets.get(alias):
            is_same = os.path.realpath(namesake.params.model) == os.path.realpath(params.model)
            if not is_same or self._lora or self._mmproj:
                raise InputError(f"{namesake.where}: [{alias}] is also the name of -m's model")
            return namesake
        self._own = {alias: Preset(alias, params, self._sampling)}
        return self._own[alias]


def _first_for_the_ring(presets: list[Preset]) -> Preset | None:
    for preset in presets:
        try:
            open_checkpoint(preset.params.model)
        except EncoderModelError:
            continue
        except PipelineError:
            pass  # which loading reports, with the preset's line
        return preset
    return None
