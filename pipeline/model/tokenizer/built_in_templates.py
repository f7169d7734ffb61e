"""Chat templates for models whose makers publish a Python encoder in place of one."""

import json
from collections.abc import Collection, Sequence
from importlib.resources import files

from .vocabulary import DSML

TEKKEN_VERSIONS = {f"v{version}": version for version in (3, 7, 11, 13, 15)}
# By `model_type`, or a GGUF's architecture. The first GGUFs of V3.2 were written as V3's.
_DEEPSEEK_VERSIONS = {
    "deepseek_v32": 3,
    "deepseek32": 3,
    "deepseek2": 3,
    "deepseek_v4": 4,
    "deepseek4": 4,
}


def tekken_template(
    version: int, added: Collection[str], efforts: Sequence[str] = (), usual_effort: str = ""
) -> str:
    """Mistral's, for a vocabulary with these added tokens."""
    think = ["[THINK]", "[/THINK]"] if version >= 13 and "[THINK]" in added else []
    return _template(
        "tekken", version=version, think=think, efforts=efforts, usual_effort=usual_effort
    )


def deepseek_template(architecture: object, added: Collection[str]) -> str | None:
    """That of V3.2 or V4, or None for any other model."""
    version = _DEEPSEEK_VERSIONS.get(str(architecture))
    return _template("deepseek", version=version) if version and DSML in added else None


def _template(name: str, **settings: object) -> str:
    head = "".join(f"{{% set {key} = {json.dumps(value)} %}}\n" for key, value in settings.items())
    return head + (files(__package__) / "templates" / f"{name}.jinja").read_text("utf-8")
