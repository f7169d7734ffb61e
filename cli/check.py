"""pipeline-ctl check: whether a model can run, and in how much memory."""

import json
import logging

from pipeline import ContextParams
from pipeline.cluster.plan.costs import model_costs
from pipeline.model.check import check
from pipeline.model.lora.fit import with_lora
from pipeline.options import shown_size

log = logging.getLogger(__name__)

_USUAL_CONTEXT = 4096


def print_needs(params: ContextParams, as_json: bool) -> None:
    checkpoint = with_lora(check(params.model), params.lora)
    costs = model_costs(checkpoint, params.quant, params.cache_type)
    longest, family = costs.context, checkpoint.config.architecture
    if params.context and params.context > longest:
        log.warning("the model was made for %d tokens, and -c allows more", longest)
    contexts = {params.context} if params.context else {min(_USUAL_CONTEXT, longest), longest}
    caches = {size: sum(layer.cache(size) for layer in costs.layers) for size in sorted(contexts)}
    if as_json:
        facts = {
            "model": checkpoint.name,
            "architecture": family,
            "layers": len(costs.layers),
            "weight_type": costs.weight_type,
            "weight_bytes": costs.size,
            "caches": [{"context": tokens, "bytes": size} for tokens, size in caches.items()],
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
