"""transformers' side of `pipeline-bench image`. Only that side's own process imports this."""

import io
from collections.abc import Callable
from typing import Any

import torch
import transformers
from PIL import Image


def first_token_of(model: str, threads: int, question: str) -> Callable[[bytes], tuple[int, int]]:
    """From an image's file to the prompt's length and the greedy reply's first token."""
    library: Any = transformers
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    processor = library.AutoProcessor.from_pretrained(model)
    network = library.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]

    def first_token(data: bytes) -> tuple[int, int]:
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        images = [Image.open(io.BytesIO(data))]
        inputs = processor(text=text, images=images, add_special_tokens=False, return_tensors="pt")
        with torch.inference_mode():
            tokens = network.generate(**inputs, max_new_tokens=1, do_sample=False)[0]
        return len(tokens) - 1, int(tokens[-1])

    return first_token
