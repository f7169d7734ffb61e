"""Downloading all that a model needs, so that it then runs with no network."""

from pipeline.errors import InputError

from .checkpoint import Checkpoint
from .files.hub import HubRepo
from .files.hub_id import HubId
from .files.locate import open_in_hub
from .manifest import verify_download
from .sampling_defaults import sampling_defaults
from .tokenizer import load_tokenizer


def pull(model: str) -> None:
    """Fetch the latest commit of a hub id. The one that is here stays in use until that is whole.

    A model that cannot run is refused from its headers, before its weights are downloaded.
    """
    if not (id := HubId.parse(model)):
        raise InputError(
            f"{model!r:.200} is not a hub id, such as ORG/NAME or ORG/NAME:Q4_0. A file or a "
            "folder needs no pulling: give its path to pipeline-run."
        )
    source = HubRepo.latest(id)
    weights = open_in_hub(source, id)
    checkpoint = Checkpoint(str(id), weights, lambda: open_in_hub(source, id))
    load_tokenizer(checkpoint)
    sampling_defaults(checkpoint)
    for shard in sorted(filter(None, set(weights.homes.values()))):
        source.fetch(shard)
    checkpoint.fetch(checkpoint.all_tensors())
    verify_download(checkpoint, checkpoint.all_tensors())
    source.pin()
