"""The sampling settings that come with a model, as options of a request."""

import logging
from typing import Any

from pipeline.errors import InputError
from pipeline.params import SamplingParams

from .checkpoint import Checkpoint
from .files.blob import read_json

log = logging.getLogger(__name__)

_GGUF_KEYS = {
    "general.sampling.temp": "temp",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repeat_penalty",
    "general.sampling.penalty_last_n": "repeat_last_n",
}
_JSON_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repeat_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "stop_strings": "stop",
}


def sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    """From a GGUF's `general.sampling.*`, or from generation_config.json."""
    settings, keys = checkpoint.gguf_metadata, _GGUF_KEYS
    if settings is None:
        path = checkpoint.side_file("generation_config.json")
        settings, keys = read_json(path) if path else {}, _JSON_KEYS
    options = {}
    for key, name in keys.items():
        if (value := settings.get(key)) in (None, []):
            continue
        if isinstance(value, float):
            value = float(f"{value:.7g}")  # 0.6 as it was, before a GGUF made a float32 of it
        if name == "top_k" and value == -1:
            value = 0
        try:
            options[name] = getattr(SamplingParams.of(**{name: value}), name)
        except InputError as error:
            log.warning("ignoring %s in the settings of %s (%s)", key, checkpoint.name, error)
    if settings.get("do_sample") is False:
        options["temp"] = 0.0
    return options
