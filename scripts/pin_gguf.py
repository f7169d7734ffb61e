"""Record how llama.cpp's converter lays out the tests' tiny models, in tests/families/pins.

    python scripts/pin_gguf.py LLAMA_CPP_FOLDER [VARIANT ...]

Each model is converted twice. First every weight holds its own serial number, which shows where
each value goes. Then the weights are random, and the pin is kept only if it rebuilds that file.
Tokenizers are no part of a pin. The present pins are from llama.cpp f5e6915.
"""

import argparse
import importlib
import json
import logging
import sys
import tempfile
import traceback
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_NUMBERS = 1 << 21  # few enough to survive 1 + w and -exp(w) in float32
# A file's architecture, the metadata under that name, and its tensors.
Converted: TypeAlias = tuple[str, dict[str, Any], dict[str, NDArray[np.float32]]]


def convert(model: Any) -> Converted:
    import convert_hf_to_gguf as converter
    import gguf

    from tests import tiny_models

    with tempfile.TemporaryDirectory() as temporary:
        folder = tiny_models.save_safetensors(model, Path(temporary))
        settings = converter.ModelBase.load_hparams(folder, False)
        name = converter.get_model_architecture(settings, converter.ModelType.TEXT)
        kind, path = converter.get_model_class(name), folder / "model.gguf"
        saved = json.loads((folder / "config.json").read_text())
        # transformers' defaults would give a dense Nemotron experts.
        given = {"hparams": saved} if saved["model_type"] == "nemotron_h" else {}
        job = kind(folder, gguf.LlamaFileType.ALL_F32, path, eager=True, **given)
        if saved["model_type"] == "deepseek_v4":
            job._write_mxfp4_expert_tensor = partial(_stack_float_experts, job)
        return written(job, path)


def written(job: Any, path: Path) -> Converted:
    """Run a converter that writes `path`."""
    import gguf

    getattr(job, "impl", job).set_vocab = lambda: None  # it takes only known models' tokenizers
    job.write()
    file = gguf.GGUFReader(path)
    architecture = file.fields["general.architecture"].contents()
    metadata = {
        key.removeprefix(f"{architecture}."): _short(field.contents())
        for key, field in file.fields.items()
        if key.startswith(f"{architecture}.")
    }
    tensors = {
        t.name: np.array(
            t.data if t.data.dtype.kind == "i" else gguf.dequantize(t.data, t.tensor_type)
        )
        for t in file.tensors
    }
    return architecture, metadata, tensors


def _stack_float_experts(job: Any, layer: int, matrix: str, role: Any) -> list[str]:
    """For DeepSeek V4, the converter takes experts only in MXFP4."""
    count = job.hparams["n_routed_experts"]
    names = [f"layers.{layer}.ffn.experts.{expert}.{matrix}.weight" for expert in range(count)]
    stack = np.stack([job.model_tensors[name]().numpy() for name in names])
    job.gguf_writer.add_tensor(job.format_tensor_name(role, layer), stack)
    return names


def _short(value: Any) -> Any:
    if isinstance(value, list):
        return [_short(item) for item in value]
    return float(str(np.float32(value))) if isinstance(value, float) else value


def strided_run(index: NDArray[np.int64]) -> tuple[list[int], list[int]]:
    """The sizes and strides of the longest strided view that `index` starts with."""
    sizes: list[int] = []
    strides: list[int] = []
    block = 1
    while len(index) >= 2 * block and (stride := int(index[block] - index[0])) > 0:
        blocks = index[: len(index) // block * block].reshape(-1, block)
        fits = (blocks == blocks[0] + stride * np.arange(len(blocks))[:, None]).all(axis=1)
        count = len(blocks) if fits.all() else int(fits.argmin())
        if count == 1:
            break
        sizes, strides, block = [count, *sizes], [stride, *strides], block * count
    return sizes, strides


def trace(values: NDArray[np.float32], names: list[str], starts: NDArray[np.int64]) -> Any:
    """A pin's entry for a tensor of the numbered model."""
    flat = values.ravel().astype(np.float64)
    function = "-exp(w)" if flat[0] < 0 else "1 + w" if flat[0] >= 1 else "w"
    plain = np.log(-flat) if flat[0] < 0 else flat - (flat[0] >= 1)
    numbers = np.rint(plain * _NUMBERS).astype(np.int64)
    owners = np.searchsorted(starts, numbers, side="right") - 1
    runs, at = [], 0
    while at < len(numbers):
        owner = owners[at]
        stop = at + int(np.append(owners[at:] != owner, True).argmax())
        sizes, strides = strided_run(numbers[at:stop])
        runs.append([names[owner], int(numbers[at] - starts[owner]), sizes, strides])
        at += int(np.prod(sizes))
    return {"runs": runs} | ({} if function == "w" else {"function": function})


def make_pin(build: Callable[[], Any], convert: Callable[[Any], Converted]) -> dict[str, Any]:
    import torch

    from tests import gguf_pins, tiny_models

    numbered = build()
    weights = tiny_models.weights(numbered)
    starts = np.cumsum([0, *(weight.numel() for weight in weights.values())])
    if starts[-1] > _NUMBERS:
        raise ValueError(f"it has more than {_NUMBERS} weights")
    for weight, start in zip(weights.values(), starts, strict=False):
        weight.copy_((torch.arange(weight.numel()) + int(start)).reshape(weight.shape) / _NUMBERS)
    traced = convert(numbered)[2]

    model = build()
    architecture, metadata, tensors = convert(model)
    entries = {
        name: {"shape": list(values.shape)}
        | (
            {"values": _short(values.ravel().tolist())}
            if np.array_equal(values, traced[name])
            else trace(traced[name], list(weights), starts)
        )
        for name, values in tensors.items()
    }
    pin = {"architecture": architecture, "metadata": metadata, "tensors": entries}
    for name, values in gguf_pins.tensors(pin, model).items():
        np.testing.assert_array_equal(values, tensors[name], err_msg=name)
    return pin


def as_text(pin: dict[str, Any]) -> str:
    """JSON with a line for each key and tensor, so that a change reads well in a diff."""
    parts = [f'"architecture": {json.dumps(pin["architecture"])}']
    for section in ("metadata", "tensors"):
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in pin[section].items())
        parts.append(f'"{section}": {{\n' + ",\n".join(lines) + "\n}")
    return "{" + ",\n".join(parts) + "}\n"


def read_arguments(about: str) -> list[str]:
    """Makes the converter importable, and returns the variants that were named."""
    parser = argparse.ArgumentParser(description=about.splitlines()[0])
    parser.add_argument("llama_cpp", type=Path, help="a checkout of llama.cpp")
    parser.add_argument("variants", nargs="*", help="default: all")
    args = parser.parse_args()
    if not (args.llama_cpp / "convert_hf_to_gguf.py").is_file():
        parser.error(f"{args.llama_cpp} has no convert_hf_to_gguf.py")
    # The converter needs its own gguf package, so nothing that imports one may come earlier.
    sys.path.insert(0, str(args.llama_cpp / "gguf-py"))
    importlib.import_module("gguf")
    # gguf-py has a `tests` too.
    sys.path[:1] = map(str, [Path(__file__).parents[1], args.llama_cpp])
    logging.disable(logging.WARNING)
    return list(args.variants)


def pin_each(named: list[str], known: Collection[str], pin: Callable[[str], None]) -> int:
    """Returns the exit status."""
    if unknown := set(named) - set(known):
        sys.exit(f"no such variant: {', '.join(sorted(unknown))}")
    failed = False
    for variant in named or known:
        try:
            pin(variant)
        except Exception:  # the other variants are still worth having
            failed = True
            print(f"{variant} failed:\n{traceback.format_exc()}")
        else:
            print(f"{variant} pinned")
    return int(failed)


def main() -> int:
    named = read_arguments(__doc__)
    from tests import gguf_pins, tiny_models

    def pin(variant: str) -> None:
        text = as_text(make_pin(partial(tiny_models.build, variant), convert))
        (gguf_pins.FOLDER / f"{variant}.json").write_text(text)

    return pin_each(named, tiny_models.VARIANTS, pin)


if __name__ == "__main__":
    sys.exit(main())
