"""Tiny models that see, each built once, and chats with pictures."""

import base64

from pipeline.model.vision import Tower
from tests import vision_models
from tests.vision_models import encoded, picture

WIDE, TALL, OTHER = (encoded(picture(*one)) for one in ((60, 45, 0), (30, 52, 1), (60, 45, 2)))


_BUILT = {}


def seeing(variant, tmp_path_factory):
    """Its folder, and transformers' model."""
    if variant not in _BUILT:
        # transformers lets a unified Gemma's image see past its window, which no real one exceeds.
        changes = {"sliding_window": 80} if variant == "gemma4-unified" else {}
        model, folder = vision_models.build(variant, **changes), tmp_path_factory.mktemp("seeing")
        _BUILT[variant] = str(vision_models.save(variant, model, folder)), model
    return _BUILT[variant]


def said(*parts, role="user"):
    """A message of texts and images' bytes."""
    kinds = ["text" if isinstance(part, str) else "image" for part in parts]
    content = [{"type": kind, kind: part} for kind, part in zip(kinds, parts, strict=True)]
    return {"role": role, "content": content}


def in_base64(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{in_base64(data)}"


def watch_tower(monkeypatch, before=lambda check: None):
    """A list of the images that the tower is given from now on."""
    encode, images = Tower.encode, []

    def watched(self, image, check):
        images.append(image.data)
        before(check)
        return encode(self, image, check)

    monkeypatch.setattr(Tower, "encode", watched)
    return images
