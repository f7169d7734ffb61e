"""pipeline-ctl check: whether a model can run, and in how much memory."""

import json

from pipeline import ContextParams
from pipeline.cluster.plan.costs import model_costs
from pipeline.engine.image_feed import ImageEncoder, find_vision
from pipeline.engine.speculative.drafters import draft_memory, find_draft_layer
from pipeline.errors import EncoderModelError, InputError
from pipeline.model.check import check, check_part
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.encoder.bert_files import describe_bert
from pipeline.model.lora.fit import with_lora
from pipeline.options import shown_size

_USUAL_CONTEXT = 4096


def print_needs(params: ContextParams, as_json: bool) -> None:
    try:
        checkpoint = with_lora(check(params.model), params.lora)
    except EncoderModelError:
        _print_encoder(params, as_json)
        return
    costs = model_costs(checkpoint, params.quant, params.cache_type)
    longest = checkpoint.config.context_under(params.context)
    family = checkpoint.config.architecture
    contexts = {longest} if params.context else {min(_USUAL_CONTEXT, longest), longest}
    caches = {size: sum(layer.cache(size) for layer in costs.layers) for size in sorted(contexts)}
    draft_bytes, no_drafts = _draft_needs(checkpoint, params)
    image_bytes, no_images = _image_needs(checkpoint, params)
    if as_json:
        facts = {
            "model": checkpoint.name,
            "architecture": family,
            "layers": len(costs.layers),
            "weight_type": costs.weight_type,
            "weight_bytes": costs.size,
            "caches": [{"context": tokens, "bytes": size} for tokens, size in caches.items()],
            "draft_bytes": draft_bytes,
            "image_bytes": image_bytes,
            "draft_problem": no_drafts,
            "image_problem": no_images,
            "illegal_cuts": sorted(costs.illegal_cuts),
        }
        print(json.dumps(facts))
        return
    print(f"{checkpoint.name} can run: {family}, {len(costs.layers)} layers.")
    print(f"Its weights take {shown_size(costs.size)} of memory, mostly as {costs.weight_type}.")
    if costs.illegal_cuts:
        print(f"Some layers share state, so it can be cut into at most {costs.most_stages} parts.")
    for tokens, size in caches.items():
        print(f"With the cache for {tokens:,} tokens, that is {shown_size(costs.size + size)}.")
    for use, size in ("drafts", draft_bytes), ("images", image_bytes):
        if size:
            print(f"If the head has room, it takes {shown_size(size)} more for {use}.")
    for title, problem in ("No draft layer", no_drafts), ("No images", no_images):
        if problem:
            print(f"{title}: {problem}")


def _draft_needs(checkpoint: Checkpoint, params: ContextParams) -> tuple[int, str]:
    """The bytes, or else why a draft layer that it has would go unused."""
    try:
        if layer := find_draft_layer(params, checkpoint):
            check_part(layer)
    except InputError as error:
        if params.draft_model:
            raise
        return 0, str(error)
    return draft_memory(params, checkpoint), ""


def _image_needs(checkpoint: Checkpoint, params: ContextParams) -> tuple[int, str]:
    """The bytes, or else why images would be refused."""
    if isinstance(vision := find_vision(checkpoint, params), str):
        return 0, vision
    try:
        check_part(vision.checkpoint)
    except InputError as error:
        return 0, str(error)
    return ImageEncoder(vision, checkpoint.config, params).size, ""


def _print_encoder(params: ContextParams, as_json: bool) -> None:
    files = describe_bert(params.model)
    files.read_framing()
    config, size = files.config, files.memory(params.quant)
    if as_json:
        facts = {"model": files.name, "architecture": config.family, "layers": config.layers}
        print(json.dumps(facts | {"encoder_bytes": size}))
        return
    print(f"{files.name} can run: {config.family}, {config.layers} layers.")
    print(f"It is an encoder, which takes {shown_size(size)} of the head's memory.")
