"""Which model answers a request for embeddings or for scores.

An encoder runs beside the ring's model. Only a decoder that embeds takes the ring's turn.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pipeline.engine.api.embedding import Embedder, Encoder, RingEmbedder
from pipeline.errors import EncoderModelError, InputError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.encoder.pooler import Pooler, decoder_pooler
from pipeline.options import shown_size
from pipeline.params import ContextParams
from pipeline.system.memory import free_memory

from . import cl100k
from .models import Models, in_thread
from .presets import Preset
from .responses import ApiError

_KEPT = 2  # of the models that were opened for a request: one to embed, and one to rerank


class Embedders:
    """The encoders of --encoder, and whichever presets and pulled models embed or rerank.

    It belongs to the event loop.
    """

    def __init__(self, models: Models) -> None:
        self._models = models
        self._opened: dict[ContextParams, Encoder | Pooler] = {}  # the least recently used first
        self._opening = asyncio.Lock()

    @asynccontextmanager
    async def use(self, name: str, scores: bool, user: str) -> AsyncIterator[tuple[str, Embedder]]:
        """The model's alias, and the model. `scores` is whether a reranker is wanted."""
        models, catalogue = self._models, self._models.catalogue
        if alias := catalogue.encoder_named(name):
            yield alias, catalogue.encoders[alias]
            return
        if name in cl100k.MODELS and name not in catalogue.presets:
            name = ""
        name = name if name in catalogue.presets else name.removesuffix(":latest")
        preset, _ = await models.resolve(name)
        fitting = [a for a, one in catalogue.encoders.items() if one.pooler.is_scorer == scores]
        may_stand_in = len(fitting) < 2 and (scores or catalogue.always_falls_back)
        if name and not (preset or may_stand_in):  # two models' vectors must not meet in one index
            known = " or ".join(fitting or catalogue.offered)
            message = f"there is no model {name!r:.200} on this server; try {known}"
            raise ApiError(404, message, "model_not_found", "model")
        if fitting and not preset:
            yield fitting[0], catalogue.encoders[fitting[0]]
            return
        if not preset and len(catalogue.presets) != 1:  # or the answer would change with each swap
            kind = "reranker" if scores else "embedding model"
            message = f"this server has no {kind} to use by default; --encoder MODEL would add one"
            raise ApiError(404, message, "model_not_found", "model")
        preset = preset or next(iter(catalogue.presets.values()))
        try:
            found = await self._open(preset)
        except InputError as error:
            advice = f" This server has {' and '.join(fitting)}." if fitting else ""
            raise ApiError(400, f"{error}{advice}", "invalid_value", "model") from None
        if isinstance(found, Encoder):
            yield preset.alias, found
        elif scores:
            message = f"{preset.alias} makes embeddings, and is no reranker"
            raise ApiError(400, message, "invalid_value", "model")
        else:
            async with models.use(preset.alias) as lease:
                yield lease.alias, RingEmbedder(lease.engine, found, user)

    async def _open(self, preset: Preset) -> Encoder | Pooler:
        """One that is dropped is freed once its last request has ended."""
        params = preset.params
        if params not in self._opened:
            async with self._opening:
                if params not in self._opened:
                    self._opened[params] = await in_thread(_open, params, self._models.params)
        self._opened[params] = found = self._opened.pop(params)
        for old in list(self._opened)[:-_KEPT]:
            del self._opened[old]
        return found


def _open(params: ContextParams, present: ContextParams) -> Encoder | Pooler:
    try:
        return decoder_pooler(open_checkpoint(params.model))
    except EncoderModelError:
        encoder = Encoder(params.model, params)
    if present.max_memory or encoder.memory > min(free_memory().values()):
        raise InputError(
            f"{encoder.name} needs {shown_size(encoder.memory)} of the head's memory, which the "
            "ring's plan has not left. Start the server with it as --encoder."
        )
    return encoder
