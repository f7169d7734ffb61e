"""Which of a folder's or a repository's files is the model."""

import re
from collections.abc import Iterable

from pipeline.errors import InputError

from .gguf_model import PART, first_part
from .safetensors_model import find_entry
from .source import Source

ACCEPTED = "Give a GGUF file, a model folder, or a hub id such as ORG/NAME or ORG/NAME:Q4_0."
# Layers that draft for another model, by the names under which llama.cpp looks for them.
DRAFTER = re.compile(r"(^|/)(mtp|eagle3|dflash|dspark)(-[^/]*$|/)", re.IGNORECASE)
_QUANT = re.compile(
    r"(?<![A-Z0-9])((UD-)?[IT]?Q[0-9](_[A-Z0-9]+)*|(BF|FP?)(16|32)|(MX|NV)FP4(_MOE)?)(?![A-Z0-9])"
)
# What macOS leaves beside a file or in an archive, vision projectors and importance matrices.
_NO_MODEL = re.compile(r"(^|/)(\._|imatrix)[^/]*$|mmproj[^/]*$|\.imatrix\.gguf$", re.IGNORECASE)
# Where none is named: about four bits a weight, or else more, and fewer only as a last resort.
_PREFERRED = (
    *("Q4_K_M", "Q4_K", "Q4_0", "MXFP4", "NVFP4", "IQ4", "Q4", "Q5_K_M", "Q5", "Q6", "Q8"),
    *("BF16", "F16", "FP16", "F32", "FP32", "Q3", "IQ3", "Q2", "IQ2", "TQ2", "IQ1", "TQ1", "Q1"),
)


def stem(filename: str) -> str:
    match = PART.fullmatch(filename)
    return match["stem"] if match else filename.removesuffix(".gguf").removesuffix(".safetensors")


def gguf_models(files: Iterable[str]) -> list[str]:
    """One name for each model. A drafter's name counts only where there is no other."""
    models = {first_part(name) for name in files if not _NO_MODEL.search(name)}
    models = {name for name in models if not DRAFTER.search(name)} or models
    # Some repositories publish one model both whole and split.
    return sorted(n for n in models if not (PART.fullmatch(n) and f"{stem(n)}.gguf" in models))


def quant_label(filename: str) -> str:
    found = [match[0] for match in _QUANT.finditer(stem(filename).upper())]
    return found[-1] if found else filename


def choose_entry(source: Source, quant: str) -> tuple[str, list[str]]:
    """The file to open, and the other quantisations if it is the usual one among several."""
    files = source.files()
    if quant in files and quant.lower().endswith(".gguf"):
        return quant, []
    models = gguf_models(name for name in files if name.lower().endswith(".gguf"))
    if not quant:
        entry = find_entry(files)
        if entry and ("config.json" in files or not models):
            return entry, []
        if len(models) == 1:
            return models[0], []
        if not models:
            raise no_model(source)
    if not models:
        raise InputError(f"{source.label} has no GGUF files. Leave out `:{quant}`.")
    labels = {name: quant_label(name) for name in models}
    offered = sorted(set(labels.values()))
    wanted = quant.upper() or _usual(offered)
    chosen = [name for name in models if wanted in (labels[name].upper(), name.upper())]
    chosen = chosen or [name for name in models if labels[name] == f"UD-{wanted}"]
    if len(chosen) == 1:
        return chosen[0], [] if quant else [one for one in offered if one != wanted]
    problem = "holds several GGUF models" if chosen or not quant else f"has no {quant}"
    choices = ", ".join(chosen or offered)
    raise InputError(f"{source.label} {problem}. Add one of these after a colon: {choices}.")


def _usual(labels: list[str]) -> str:
    for start in _PREFERRED:
        if fitting := [one for one in labels if one.removeprefix("UD-").startswith(start)]:
            return min(fitting, key=len)
    return ""


def no_model(source: Source) -> InputError:
    files = source.files()
    if any(name.endswith((".bin", ".pth", ".pt")) for name in files):
        return InputError(
            f"{source.label} has only pickled PyTorch weights, which can run code and are never "
            "loaded. Convert them to safetensors or GGUF."
        )
    if inner := [name.rpartition("/")[0] for name in files if name.endswith("/config.json")]:
        return InputError(
            f"{source.label} has its models in folders. Add one after a slash: {', '.join(inner)}."
        )
    return InputError(f"{source.label} holds no safetensors or GGUF model. {ACCEPTED}")
