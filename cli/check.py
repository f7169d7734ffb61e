"""pipeline-ctl check: whether a model can run, and in how much memory."""

import json

from pipeline import ContextParams
from pipeline.cluster.plan.costs import model_costs
from pipeline.engine.image_feed import find_image_encoder
from pipeline.engine.speculative.drafters import draft_memory
from pipeline.errors import EncoderModelError
from pipeline.model.check import check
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
    tower = find_image_encoder(checkpoint, params)
    draft_bytes, image_bytes = draft_memory(params, checkpoint), tower.size if tower else 0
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
    for use, size in ("its draft layer", draft_bytes), ("images", image_bytes):
        if size:
            print(f"If the head has room, it takes {shown_size(size)} more for {use}.")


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
