"""The flags of pipeline-run that say what the head does, and the rules among them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from os.path import realpath
from typing import Any

from pipeline import CommParams, ContextParams, InputError, SamplingParams
from pipeline.comm.codecs.datatypes import is_sparse
from pipeline.options import Kind, OptionError, Params, conflict, flag, option, path, pick, switch
from pipeline.params import DraftOptions
from pipeline.params.serve import PresetParams, ServeParams

log = logging.getLogger("pipeline")

_GROUP = "what the head does"


def _paths(value: Any) -> tuple[str, ...]:
    return tuple(map(path, value if isinstance(value, list | tuple) else [value]))


# fmt: off
@dataclass(frozen=True, kw_only=True)
class TaskParams(Params):
    """What a head that does not serve is to do."""

    prompt: str | None = option(None, str, "TEXT", "answer this", _GROUP, "-p")
    file: str | None = option(
        None, str, "FILE", "take the prompt from a file; - is standard input", _GROUP, "-f",
        kind=Kind.PATH)
    image: tuple[str, ...] = option(
        (), _paths, "FILE", "an image that goes with the prompt; may be repeated", _GROUP,
        kind=Kind.PATH, repeats=True)
    chat: bool = option(False, switch, "", "chat in the terminal", _GROUP)
    perplexity: bool = option(False, switch, "", "measure the perplexity of -f's text", _GROUP)
    system: str | None = option(
        None, str, "TEXT", "the system message for the chat template", _GROUP)
    raw: bool = option(
        False, switch, "", "continue the prompt as it is, with no chat template", _GROUP)
    session: str | None = option(
        None, str, "FILE", "restore the state from FILE if it exists, and save it", _GROUP,
        kind=Kind.PATH)
    json: bool = option(
        False, switch, "", "print one JSON object instead of streaming text", _GROUP)
    provenance: bool = option(
        False, switch, "", "add to --json what made the result; the first time reads all the model",
        _GROUP)
# fmt: on


FLAG_GROUPS = TaskParams, ServeParams, PresetParams, ContextParams, SamplingParams
TASKS = ("prompt", "file", "chat", "serve")
SERVING = (*ServeParams.options(), *PresetParams.options())
HEAD_ONLY = (
    *(*TaskParams.options(), *SamplingParams.options(), *SERVING),
    *("chunk_size", "parallel", "trace", "expert_mode", "optimize", "n_layer_window"),
    *("prefix_cache", "state_memory", "use_all", "mmproj", "vision", "image_tokens"),
    *("encoder", "link", "dump_tokens"),
)
# A worker takes the head's datatype. Given its own, the last would compress what feeds the logits.
SET_BY_THE_HEAD = (
    *(*HEAD_ONLY, *DraftOptions.options(), *CommParams.options()),
    "comm_calibration",
    *("local", "discover", "discover_wait", "layer_split", "tensor_parallel", "expert_residency"),
    *("rpc_engine", "combined_ot_pattern", "combined_split_mode", "combined_tensor_split"),
)
_CONFLICTS = {
    "prompt": ("file", "chat"),
    "chat": ("file", "raw", "json", "perplexity"),
    "serve": tuple(name for name in TaskParams.options() if name != "system"),
    "raw": ("system", "image"),
    "perplexity": ("system", "session", "image", *SamplingParams.options()),
}


def check_task(given: Mapping[str, Any], params: ContextParams) -> None:
    """Refuse flags that contradict each other or this process's role, and warn of useless ones."""
    if params.is_worker:
        place = f"rank {params.rank}" if params.rank else "a worker"
        for name in pick(given, {*TASKS} - {"serve"} if params.standby else TASKS):
            raise OptionError(f"{flag(name)} is for the head; this is {place}", name)
        for name in pick(given, PresetParams.options()) if params.standby else ():
            raise conflict("standby", name)
        if not params.standby and (unused := pick(given, HEAD_ONLY)):
            log.warning("ignoring %s, which only the head uses", ", ".join(map(flag, unused)))
        return
    for name in pick(given, _CONFLICTS):
        for other in pick(given, _CONFLICTS[name]):
            raise conflict(name, other)
    if "provenance" in given and "json" not in given:
        raise OptionError("--provenance needs --json", "provenance")
    if "serve" not in given:
        for name in pick(given, SERVING):
            raise OptionError(f"{flag(name)} needs --serve", name)
    for name, file in pick(given, ("file", "session")).items():
        if params.trace and realpath(params.trace) == realpath(file):
            raise OptionError(f"--trace and {flag(name)} both name {params.trace}", "trace", name)
    if not pick(given, TASKS):
        raise InputError("the head has nothing to do: give it -p TEXT, -f FILE, --chat or --serve")
    if "comm_sparse_percentage" in given and not is_sparse(params.comm.datatype):
        log.warning(
            "--comm-sparse-percentage changes nothing that this rank sends as %s",
            params.comm.datatype,
        )
