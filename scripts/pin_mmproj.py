"""Record how llama.cpp's converter lays out the tiny models that see, in tests/model/vision_pins.

    python scripts/pin_mmproj.py LLAMA_CPP_FOLDER [VARIANT ...]

It works as pin_gguf.py does, and pins each model's own file and its mmproj file.
The present pins are from llama.cpp f5e6915.
"""

import argparse
import importlib
import json
import logging
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from pin_gguf import _NUMBERS, _short, as_text, trace


def convert(variant: str, model: Any, name: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The converted file's architecture, the metadata under that name, and its tensors."""
    import convert_hf_to_gguf as converter
    import gguf

    from tests import vision_models

    with tempfile.TemporaryDirectory() as temporary:
        folder = vision_models.save(variant, model, Path(temporary))
        saved = json.loads((folder / "config.json").read_text())
        # The converter goes by two things that the published configs have.
        if saved["text_config"]["model_type"] == "llama":
            saved["text_config"]["architectures"] = ["VLlama3ForCausalLM"]
        if saved["model_type"] == "gemma4_unified":
            saved["audio_config"] = {"audio_embed_dim": 640}
        (folder / "config.json").write_text(json.dumps(saved))
        part = converter.ModelType.TEXT if name == "model" else converter.ModelType.MMPROJ
        settings = converter.ModelBase.load_hparams(folder, False)
        architecture = converter.get_model_architecture(settings, part)
        kind = converter.get_model_class(architecture, mmproj=name == "mmproj")
        job = kind(folder, gguf.LlamaFileType.ALL_F32, path := folder / "out.gguf", eager=True)
        inner = getattr(job, "impl", job)
        inner.set_vocab = lambda: None  # it accepts only the tokenizers of known models
        inner.tensor_force_quant = lambda *_: False  # 16 bits would lose the serial numbers
        job.write()
        file = gguf.GGUFReader(path)
        architecture = file.fields["general.architecture"].contents()
        metadata = {
            key.removeprefix(f"{architecture}."): _short(field.contents())
            for key, field in file.fields.items()
            if key.startswith(f"{architecture}.")
        }
        return architecture, metadata, {t.name: np.array(t.data) for t in file.tensors}


def make_pin(variant: str, name: str) -> dict[str, Any]:
    import torch

    from tests import gguf_pins, tiny_models, vision_models

    numbered, model = vision_models.build(variant), vision_models.build(variant)
    weights = tiny_models.weights(numbered)
    starts = np.cumsum([0, *(weight.numel() for weight in weights.values())])
    for weight, start in zip(weights.values(), starts, strict=False):
        weight.copy_((torch.arange(weight.numel()) + int(start)).reshape(weight.shape) / _NUMBERS)
    traced = convert(variant, numbered, name)[2]
    architecture, metadata, tensors = convert(variant, model, name)
    entries = {
        key: {"shape": list(values.shape)}
        | (
            {"values": _short(values.ravel().tolist())}
            if np.array_equal(values, traced[key])
            else trace(traced[key], list(weights), starts)
        )
        for key, values in tensors.items()
    }
    pin = {"architecture": architecture, "metadata": metadata, "tensors": entries}
    for key, values in gguf_pins.tensors(pin, model).items():
        np.testing.assert_array_equal(values, tensors[key], err_msg=key)
    return pin


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("llama_cpp", type=Path, help="a checkout of llama.cpp")
    parser.add_argument("variants", nargs="*", help="default: all")
    args = parser.parse_args()
    # The converter needs its own gguf package, so nothing that imports one may come earlier.
    sys.path.insert(0, str(args.llama_cpp / "gguf-py"))
    importlib.import_module("gguf")
    sys.path[:1] = map(str, [Path(__file__).parents[1], args.llama_cpp])
    from tests import vision_models

    logging.disable(logging.WARNING)
    vision_models.PINS.mkdir(exist_ok=True)
    for variant in args.variants or vision_models.VARIANTS:
        for name in "model", "mmproj":
            text = as_text(make_pin(variant, name))
            (vision_models.PINS / f"{variant}.{name}.json").write_text(text)
        print(f"{variant} pinned")


if __name__ == "__main__":
    main()
