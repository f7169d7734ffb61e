"""Whether a rank's own model is the one that it is offered, as far as the offered tensors go."""

import logging
from typing import Any

from pipeline.comm.wire import field
from pipeline.errors import WireError
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.files.weights import some_of
from pipeline.model.manifest import check_config, describe, hash_tensors, verify

log = logging.getLogger(__name__)


def offered_manifest(checkpoint: Checkpoint, names: list[str]) -> dict[str, Any]:
    """It also names the optional tensors that the model lacks, which a copy must lack too."""
    config, ropes = checkpoint.config, checkpoint.weights.reader.rope_tensors
    possible = [name for layer in range(config.layers) for name in config.layer_tensors(layer)]
    absent = [name for name in (*possible, *ropes) if not checkpoint.has(name)]
    return describe(checkpoint, names) | {"absent": absent}


def verify_own(own: Checkpoint, manifest: dict[str, Any]) -> dict[str, dict[str, str]]:
    """Returns its own entries for those with no digest. Raises ModelMismatch or InputError."""
    check_config(own, manifest)
    names = [*field(manifest, "tensors", dict), *field(manifest, "absent", list)]
    if not all(type(name) is str for name in names):
        raise WireError("the manifest names a tensor by something other than text")
    unverified = verify(own, filter(own.has, names), manifest)
    if unverified:
        log.warning("the head has no digest to compare with for %s", some_of(unverified))
    return hash_tensors(own, unverified)
