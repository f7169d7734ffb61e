"""Record how llama.cpp's converter lays out the tiny models that see, in tests/model/vision_pins.

    python scripts/pin_mmproj.py LLAMA_CPP_FOLDER [VARIANT ...]

It works as pin_gguf.py does, and pins each model's own file and its mmproj file.
The present pins are from llama.cpp f5e6915.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from pin_gguf import Converted, as_text, make_pin, pin_each, read_arguments, written


def convert(variant: str, name: str, model: Any) -> Converted:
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
        # 16 bits would lose the serial numbers.
        getattr(job, "impl", job).tensor_force_quant = lambda *_: False
        return written(job, path)


def main() -> int:
    named = read_arguments(__doc__)
    from tests import vision_models

    def pin(variant: str) -> None:
        for name in "model", "mmproj":
            made = make_pin(partial(vision_models.build, variant), partial(convert, variant, name))
            (vision_models.PINS / f"{variant}.{name}.json").write_text(as_text(made))

    return pin_each(named, vision_models.VARIANTS, pin)


if __name__ == "__main__":
    sys.exit(main())
