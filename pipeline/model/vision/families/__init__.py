"""The vision families."""

from pipeline.model.vision.family import Family

from .gemma4 import Gemma4, Gemma4Unified
from .pixtral import Pixtral
from .qwen3_vl import Qwen3Vl
from .siglip import Gemma3, SmolVlm

FAMILIES: tuple[type[Family], ...] = SmolVlm, Qwen3Vl, Gemma3, Gemma4, Gemma4Unified, Pixtral
