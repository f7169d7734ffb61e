"""SmolVLM from the hub against transformers, on pictures that are drawn here.

Its processor is the one on Pillow, and is set to the few tiles that `image_tokens` leaves.
"""

import io

import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont, ImageOps

from pipeline import Ring
from tests.vision_models import encoded

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def circle():
    """Red on a transparent black."""
    image = Image.new("RGBA", (400, 190))
    ImageDraw.Draw(image).ellipse((120, 15, 280, 175), "red")
    return encoded(image)


def sign():
    """As a phone that is held upright stores it."""
    image, exif = Image.new("RGB", (400, 300), "white"), Image.Exif()
    ImageDraw.Draw(image).text((200, 150), "HELLO", "black", ImageFont.load_default(100), "mm")
    exif[0x0112] = 6
    return encoded(image.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)


@pytest.mark.parametrize(
    ("draw", "question", "word", "across"),
    [(circle, "What colour is the circle?", "red", 2), (sign, "What does it say?", "hello", 1)],
)
def test_greedy_answers_are_those_of_transformers(draw, question, word, across, reference):
    parts = [{"type": "image", "image": draw()}, {"type": "text", "text": question}]
    chat = [{"role": "user", "content": parts}]
    with Ring(MODEL, image_tokens=64 * (across**2 + 1), cache_type="f32") as ring:
        reply = ring.generate(chat, temp=0, max_tokens=12, top_logprobs=1)

    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    inputs = processor(
        text=processor.apply_chat_template(chat, add_generation_prompt=True),
        images=[ImageOps.exif_transpose(Image.open(io.BytesIO(draw())))],
        size={"longest_edge": 512 * across},
        return_tensors="pt",
    )
    theirs = reference.generate(
        **inputs,
        max_new_tokens=len(reply.tokens),
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert reply.prompt_tokens + reply.tokens == theirs.sequences[0].tolist()
    logprobs = torch.cat(theirs.logits).log_softmax(-1).max(-1).values.tolist()
    assert reply.logprobs == pytest.approx(logprobs, abs=2e-3)
    assert word in reply.text.lower()
