"""Tiny random models that see, with transformers' processors, and the pictures that tests draw.

torchvision is not needed: every processor here is the one on Pillow. Gemma 4's unified models have
none, and get Gemma 4's with a patch as large as a row's square, which cuts the same pixels.
"""

import importlib
import io
import json
import sys
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image, ImageDraw
from safetensors.torch import load, save_file
from transformers.models.pixtral import image_processing_pil_pixtral

from tests import gguf_pins, tiny_models

PINS = Path(__file__).parent / "model" / "vision_pins"
ADDED = [
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *(f"<row_{y}_col_{x}>" for y in (1, 2, 3) for x in (1, 2, 3)),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
    *("<start_of_image>", "<end_of_image>", "<image_soft_token>"),
    *("<|image>", "<image|>", "<|image|>", "<|video|>", "<|audio>", "<audio|>", "<|audio|>"),
    *("[IMG]", "[IMG_BREAK]", "[IMG_END]"),
]
TOKENS = tiny_models.TOKENS + ADDED
_ID = TOKENS.index
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.25, 0.3]}
_SLIDES, _WHOLE = "sliding_attention", "full_attention"


class Variant(NamedTuple):
    text: str  # the one of `tiny_models.VARIANTS` that its text model starts from
    changes: dict[str, Any]  # to that
    wrapper: dict[str, Any]
    processor: dict[str, Any]  # the image processor's settings
    marker: str  # what its template writes for an image


# The MLP's width is not whole blocks, as in SigLIP. A head has 24 values, which no vector divides.
_TOWER = {"hidden_size": 96, "intermediate_size": 112, "num_hidden_layers": 2, "patch_size": 4}
_TOWER |= {"num_attention_heads": 4}


def _smolvlm(model_type, tile):
    wrapper = {"model_type": model_type, "vision_config": _TOWER | {"image_size": tile}}
    wrapper |= {"scale_factor": 2, "image_token_id": _ID("<image>")}
    sizes = {"size": {"longest_edge": 3 * tile}, "max_image_size": {"longest_edge": tile}}
    return Variant("llama3", {"pad_token_id": None}, wrapper, sizes, "<image>")


def _qwen(text, model_type, changes=None, **tower):
    tower |= {"depth": 3, "hidden_size": 96, "intermediate_size": 112, "num_heads": 4}
    tower |= {"out_hidden_size": 64, "patch_size": 4, "num_position_embeddings": 25}
    wrapper = {"model_type": model_type, "vision_config": tower}
    for name in "vision_start", "vision_end", "image_pad", "video_pad":
        wrapper[f"{name.removesuffix('_pad')}_token_id"] = _ID(f"<|{name}|>")
    processor = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 3072}}
    marker = "<|vision_start|><|image_pad|><|vision_end|>"
    return Variant(text, changes or {}, wrapper, processor, marker)


def _gemma4(text, model_type, changes, tower):
    wrapper = {"model_type": model_type, "vision_config": tower, "audio_config": None}
    wrapper |= {"image_token_id": _ID("<|image|>"), "video_token_id": _ID("<|video|>")}
    wrapper |= {"boi_token_id": _ID("<|image>"), "eoi_token_id": _ID("<image|>")}
    return Variant(text, changes, wrapper, {"patch_size": 4, "max_soft_tokens": 70}, "<|image|>")


_GEMMA_LAYERS = {"layer_types": [_SLIDES, _WHOLE, _SLIDES, _WHOLE], "sliding_window": 12}
_GEMMA4 = _TOWER | {"num_key_value_heads": 4, "head_dim": 16, "position_embedding_size": 840}
_AHEAD = _GEMMA_LAYERS | {"use_bidirectional_attention": "vision"}
_DELTA = {"layer_types": ["linear_attention", _WHOLE] * 2}

VARIANTS = {
    "idefics3": _smolvlm("idefics3", 24),
    "smolvlm": _smolvlm("smolvlm", 26),  # as with 384 and 14, some pixels are in no patch
    "qwen3-vl": _qwen("qwen3-vl", "qwen3_vl", deepstack_visual_indexes=[0, 1, 2]),
    "qwen3-vl-moe": _qwen("qwen3-vl-moe", "qwen3_vl_moe", deepstack_visual_indexes=[1]),
    "qwen3.5": _qwen("qwen3.5", "qwen3_5", _DELTA),
    "gemma3": Variant(
        "gemma3",
        _GEMMA_LAYERS,
        {
            "model_type": "gemma3",
            "vision_config": _TOWER | {"image_size": 32, "vision_use_head": False},
            "mm_tokens_per_image": 16,
            "image_token_index": _ID("<image_soft_token>"),
            "boi_token_index": _ID("<start_of_image>"),
            "eoi_token_index": _ID("<end_of_image>"),
        },
        {"size": {"height": 32, "width": 32}, "image_seq_length": 16},
        "<start_of_image>",
    ),
    "gemma4": _gemma4("gemma4-moe", "gemma4", _AHEAD, _GEMMA4 | {"standardize": True}),
    "gemma4-e": _gemma4(
        "gemma4-e",
        "gemma4",
        {"num_hidden_layers": 7, "vocab_size_per_layer_input": len(TOKENS)},
        _GEMMA4 | {"use_clipped_linears": True},
    ),
    "gemma4-unified": _gemma4(
        "gemma4",
        "gemma4_unified",
        _AHEAD | {"sliding_window": 72},  # transformers' two masks differ on a longer image
        {"patch_size": 4, "mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 280},
    ),
    "mistral3": Variant(
        "ministral3",
        {},
        {
            "model_type": "mistral3",
            "vision_config": _TOWER
            | {"model_type": "pixtral", "image_size": 56, "hidden_act": "silu"}
            | {"num_hidden_layers": 3},
            "image_token_index": _ID("[IMG]"),
        },
        {"patch_size": 4, "size": {"longest_edge": 56}},
        "[IMG]",
    ),
}


def build(variant, seed=0, **text_changes):
    """A float32 transformers model, with at least four layers in its text model."""
    own = VARIANTS[variant]
    changes = {"num_hidden_layers": 4, "vocab_size": len(TOKENS)} | own.changes | text_changes
    tower = dict(own.wrapper["vision_config"])
    is_clipped = tower.pop("use_clipped_linears", False)  # `tiny_models` cannot fill its scalars
    wrapper = own.wrapper | {"vision_config": tower}
    model = tiny_models.build(own.text, seed, multimodal=wrapper, **changes)
    if is_clipped:
        model.config.vision_config.use_clipped_linears = True
        weights, model = model.state_dict(), type(model)(model.config).eval()
        model.load_state_dict(weights, strict=False)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in tiny_models.weights(model).items():
        if name.endswith(("_min", "_max")):  # each clips some values, and no two alike
            size = 1.5 + torch.rand((), generator=generator)
            weight.copy_(size if name.endswith("_max") else -size)
        elif weight.ndim > 3:  # a patch embedding
            weight.mul_((weight.shape[-1] / weight[0].numel()) ** 0.5)
        elif "pos" in name and "emb" in name:
            weight.mul_(weight.shape[-1] ** 0.5 / 2)
        elif name.endswith(".norm.weight") and "visual" in name:  # not 1 + w, as Qwen3.5's text's
            weight.copy_(1 + 0.2 * torch.randn(weight.shape, generator=generator))
    return model


def chat_template(variant):
    return (
        "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' }}"
        "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
        "{% for part in message['content'] %}{% if part['type'] == 'image' %}"
        + VARIANTS[variant].marker
        + "{% else %}{{ part['text'] }}{% endif %}{% endfor %}{% endif %}"
        "{{ '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )


def _tokenizer():
    vocabulary = {token: id for id, token in enumerate(tiny_models.TOKENS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, tiny_models.MERGES))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(tiny_models.SPECIAL_TOKENS + ADDED)
    return tokenizer


def _image_processor(variant, **changes):
    kind = VARIANTS[variant].wrapper["model_type"]
    names = {"idefics3": "Idefics3", "smolvlm": "SmolVLM", "gemma3": "Gemma3"}
    names |= {"gemma4": "Gemma4", "gemma4_unified": "Gemma4", "mistral3": "Pixtral"}
    maker = getattr(transformers, f"{names.get(kind, 'Qwen2VL')}ImageProcessorPil")
    colours = {} if kind.startswith("gemma4") else _COLOURS
    return maker(**colours | VARIANTS[variant].processor | changes)


def _without_video(kind):
    """Its video processor would need torchvision."""
    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})


def _pixtral_processor():
    """It imports one function from a module that needs torchvision, and whose twin does not."""
    package = "transformers.models.pixtral"
    sys.modules.setdefault(f"{package}.image_processing_pixtral", image_processing_pil_pixtral)
    return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor


@cache
def processor(variant):
    """transformers' processor, with the tokenizer and the template that `save` writes."""
    kind, images = VARIANTS[variant].wrapper["model_type"], _image_processor(variant)
    names = {}
    if kind == "gemma3":
        names = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
    elif kind.startswith("gemma4"):
        names = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>"}
        names |= {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=_tokenizer(),
        pad_token="<|endoftext|>",
        extra_special_tokens={f"{name}_token": token for name, token in names.items()},
    )
    shared = {"tokenizer": tokenizer, "chat_template": chat_template(variant)}
    if kind in ("idefics3", "smolvlm"):  # SmolVLM's own adds only videos
        return transformers.Idefics3Processor(images, image_seq_len=9, **shared)
    if kind == "gemma3":
        return transformers.Gemma3Processor(images, image_seq_length=16, **shared)
    if kind == "mistral3":
        return _pixtral_processor()(images, patch_size=4, spatial_merge_size=2, **shared)
    if kind == "gemma4_unified":
        images = _image_processor(variant, patch_size=12, pooling_kernel_size=1)
    if kind.startswith("gemma4"):
        maker = _without_video(transformers.Gemma4Processor)
        return maker(None, images, video_processor=None, **shared)
    return _without_video(transformers.Qwen3VLProcessor)(images, **shared)


def save(variant, model, folder):
    """As safetensors, with a tokenizer, a template and a processor's settings."""
    tiny_models.save_safetensors(model, folder)
    if variant == "gemma3":  # as the published files name it
        tensors = load((folder / "model.safetensors").read_bytes())
        tower = "vision_tower.", "vision_tower.vision_model."
        tensors = {name.replace(*tower): tensor for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    _tokenizer().save(str(folder / "tokenizer.json"))
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_text()) | {"chat_template": chat_template(variant)}
    path.write_text(json.dumps(settings))
    images = json.loads(_image_processor(variant).to_json_string())
    if variant.startswith("gemma4"):
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": images}))
    else:
        (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return folder


def save_gguf(variant, model, folder, type="F32", change=None):
    """The two files that llama.cpp's converter makes. Returns the text model's.

    `type` is for the tower's matrices, and `change(metadata, tensors)` may edit the mmproj file.
    Qwen's gets the processor's bounds, under keys that the converter leaves out. Gemma 4's has no
    key for its budget, and matches `processor` with `image_tokens=70`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for name in "model", "mmproj":
        pin = json.loads((PINS / f"{variant}.{name}.json").read_text())
        metadata, values = pin["metadata"], gguf_pins.tensors(pin, model)
        path = folder / ("tiny-F32.gguf" if name == "model" else f"mmproj-tiny-{type}.gguf")
        writer = gguf.GGUFWriter(path, pin["architecture"])
        if name == "model":
            _add_tokenizer(writer, variant)
        elif variant.startswith("qwen"):
            metadata |= {"vision.image_min_pixels": 256, "vision.image_max_pixels": 3072}
        if change and name == "mmproj":
            change(metadata, values)
        for key, value in metadata.items():
            add = {bool: "bool", int: "uint32", float: "float32", str: "string", list: "array"}
            getattr(writer, f"add_{add[value.__class__]}")(f"{writer.arch}.{key}", value)
        for key, tensor in values.items():
            fits = key.startswith("v.blk.") and tensor.ndim == 2 and tensor.shape[1] % 32 == 0
            kind = gguf.GGMLQuantizationType[type if fits else "F32"]
            writer.add_tensor(
                key, gguf.quantize(np.ascontiguousarray(tensor), kind), raw_dtype=kind
            )
        tiny_models.finish(writer, path)
    return folder / "tiny-F32.gguf"


def _add_tokenizer(writer, variant):
    control, kinds = tiny_models.SPECIAL_TOKENS + ADDED, gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(TOKENS)
    writer.add_token_types([kinds.CONTROL if one in control else kinds.NORMAL for one in TOKENS])
    writer.add_token_merges([" ".join(pair) for pair in tiny_models.MERGES])
    writer.add_eos_token_id(tiny_models.EOS_ID)
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat_template(variant))


def inputs(variant, messages, images):
    """transformers' inputs for a chat whose image parts are `{"type": "image"}`, and its files."""
    own = processor(variant)
    text = own.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    pictures = [[Image.open(io.BytesIO(data)) for data in images]]
    if variant == "mistral3":
        pictures = pictures[0]
    return dict(own(text=[text], images=pictures, return_tensors="pt"))


def logits(model, inputs):
    """`[tokens, vocabulary]`"""
    with torch.no_grad():
        return model(**inputs).logits[0].numpy()


def rows(model, inputs):
    """What the tower gives for all the images, with any deepstack's rows beside its own."""
    pixels = {key: value for key, value in inputs.items() if key.startswith(("pixel", "image"))}
    with torch.no_grad():
        result = model.model.get_image_features(**pixels, return_dict=True)
    sets = [result.pooler_output, *(getattr(result, "deepstack_features", None) or ())]
    return np.hstack([torch.cat(list(one)).numpy() for one in sets])


def picture(width=60, height=45, seed=0):
    """Shapes on noise, so that a turn, a shift or another filter shows."""
    random = np.random.default_rng(seed)
    image = Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
    draw = ImageDraw.Draw(image)
    for shape in (draw.ellipse, draw.rectangle) * 2:
        xs, ys = (sorted(random.integers(0, side, 2).tolist()) for side in (width, height))
        shape([xs[0], ys[0], xs[1], ys[1]], fill=tuple(random.integers(0, 256, 3).tolist()))
    return image


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()
