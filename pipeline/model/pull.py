"""Downloading all that a model needs, so that it then runs with no network."""

from contextlib import suppress

from pipeline.errors import EncoderModelError, InputError

from .checkpoint import Checkpoint
from .encoder.bert_files import bert_in
from .encoder.pooler import decoder_pooler
from .files.hub import HubRepo
from .files.hub_id import HubId
from .files.locate import files_in_hub
from .manifest import verify_download
from .sampling_defaults import sampling_defaults
from .tokenizer import load_tokenizer
from .vision import pull_vision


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
    files = files_in_hub(source, id)
    try:
        weights = files.open()
    except EncoderModelError:
        bert_in(str(id), files).read_framing()
        source.pin()
        return
    checkpoint = Checkpoint(str(id), weights, files.open)
    with suppress(InputError):  # most models make no embeddings
        decoder_pooler(checkpoint)
    load_tokenizer(checkpoint)
    sampling_defaults(checkpoint)
    for shard in sorted(filter(None, set(weights.homes.values()))):
        source.fetch(shard)
    checkpoint.fetch(checkpoint.all_tensors())
    verify_download(checkpoint, checkpoint.all_tensors())
    pull_vision(checkpoint)
    source.pin()
