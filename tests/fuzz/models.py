"""The tiny models that the targets start from. `python -m tests.fuzz.models FOLDER` saves all."""

import shutil
import sys
from pathlib import Path

from pipeline import ContextParams
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.shard import Backends, ModelShard

# The targets that need a particular one use these: experts, a window and a recurrent layer.
FEW = ("mixtral", "gemma3", "qwen3.5")


class Models:
    def __init__(self, folder):
        self.folder = folder
        self.variants = sorted(path.stem for path in folder.glob("*.gguf"))

    @classmethod
    def saved(cls, folder, variants=None):
        """This needs torch, which is slow under the sanitizers, and the targets do not."""
        from tests import gguf_pins, tiny_models
        from tests.in_process import built, saved

        for variant in variants or tiny_models.VARIANTS:
            shutil.copytree(saved(variant), folder / variant, dirs_exist_ok=True)
            gguf_pins.save(variant, built(variant), folder / f"{variant}.gguf", "Q8_0")
        return cls(folder)

    def gguf(self, variant):
        return self.folder / f"{variant}.gguf"

    def checkpoint(self, variant):
        return open_checkpoint(str(self.gguf(variant)))


def shard_of(checkpoint):
    backends = Backends(ContextParams(model="model", backend="native", threads=1))
    return ModelShard(checkpoint, backends, range(checkpoint.config.layers), None, "f16")


if __name__ == "__main__":
    Models.saved(Path(sys.argv[1]))
