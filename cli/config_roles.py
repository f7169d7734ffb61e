"""Which of a shared file's flags are meant for this process."""

import argparse
from collections.abc import Collection

from pipeline import CommParams, ContextParams, SamplingParams
from pipeline.cluster.launch import find_launch
from pipeline.params.draft import DraftOptions
from pipeline.params.presets import PresetParams
from pipeline.params.serve import ServeParams

from .config_file import Config, Settings, is_given
from .flags import given

_SERVING = {*ServeParams.options(), *PresetParams.options()}
_NOT_SERVING = {"perplexity", "system", "raw", "json", "session"}
# A worker takes the head's datatype. Given its own, the last would compress what feeds the logits.
_SET_BY_THE_HEAD = {
    *(*_SERVING, *SamplingParams.options(), *DraftOptions.options(), *CommParams.options()),
    *("local", "discover", "discover_wait", "layer_split"),
    *("rpc_engine", "combined_ot_pattern", "combined_split_mode", "combined_tensor_split"),
    "expert_residency",
}


def settings_for(
    config: Config, flags: argparse.Namespace, tasks: Collection[str], heads: Collection[str]
) -> Settings:
    """`tasks` say what a head does, and `heads` are the flags that only it uses."""
    place = {k: v for k, v in config.shared.items() if v} | given(flags, ContextParams)
    launch = find_launch(place)
    rank = launch.rank if launch else _number(place.get("rank", 0))
    if rank or place.get("join") or str(place.get("role")).lower() == "worker":
        shared = _without(config.shared, {*heads, *_SET_BY_THE_HEAD})
        return shared | config.worker | (config.ranks.get(rank, {}) if rank else {})
    settings = config.shared | config.head | config.ranks.get(0, {})
    if any(is_given(flags, task) for task in tasks):  # it replaces the file's task
        others = _NOT_SERVING if is_given(flags, "serve") else _SERVING
        return _without(settings, {*tasks, *others})
    return settings


def _without(settings: Settings, names: Collection[str]) -> Settings:
    return {name: value for name, value in settings.items() if name not in names}


def _number(rank: object) -> int:
    """0 for a bad one, which the params then refuse."""
    return int(text) if (text := str(rank).strip()).isdecimal() and len(text) < 9 else 0
