"""Whether a rank's own model is the one that it is offered, as far as the offered tensors go."""

import logging

from pipeline.cluster.protocol import Offer
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.files.weights import some_of
from pipeline.model.manifest import describe, hash_tensors, model_hash, verify

log = logging.getLogger(__name__)


def make_offer(checkpoint: Checkpoint, names: list[str], strict: bool) -> Offer:
    """The offer also names the optional tensors that the model lacks, as a copy must too."""
    config, ropes = checkpoint.config, checkpoint.weights.reader.rope_tensors
    possible = [name for layer in range(config.layers) for name in config.layer_tensors(layer)]
    absent = [name for name in (*possible, *ropes) if not checkpoint.has(name)]
    return Offer(model_hash(checkpoint), describe(checkpoint, names), (*names, *absent), strict)


def verify_own(own: Checkpoint, offer: Offer) -> dict[str, dict[str, str]]:
    """Raises ModelMismatch or InputError, or gives entries for tensors that came with no digest."""
    unverified = verify(own, filter(own.has, offer.names), offer.manifest)
    if unverified:
        log.warning("the head has no digest to compare with for %s", some_of(unverified))
    return hash_tensors(own, unverified)
