"""Ring, the class that docs/python.md describes."""

import asyncio
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

from pipeline.cluster.protocol import RankReport
from pipeline.engine.image_sources import with_images
from pipeline.engine.output.tasks import Completion
from pipeline.engine.prompts import Prompt
from pipeline.errors import EncoderModelError, InputError
from pipeline.kernels.interface import Floats
from pipeline.model.encoder.pooler import decoder_pooler
from pipeline.params import CommParams, ContextParams

from .embedding import Embedder, Encoder, RingEmbedder
from .engine import Conversation, Engine
from .generation import Generation
from .perplexity import Perplexity


class Ring:
    """A model that runs across several machines, with this process as the head.

    Options are named as the flags are: `Ring("model.gguf", local=2, comm_datatype="f16")`.
    Making one checks the options and the model. The ranks meet and load on `with`, `async with`
    or the first request. Any number of threads and tasks may then use it at once.
    """

    def __init__(self, model: str | os.PathLike[str] | ContextParams, /, **options: Any) -> None:
        base = model.as_options() if isinstance(model, ContextParams) else {"model": model}
        if "comm" in options:
            base = {name: value for name, value in base.items() if name not in CommParams.options()}
        self.params = params = ContextParams.of(**(base | options))
        self._encoders = [Encoder(name, params) for name in params.encoder]
        self._decoder: Engine | None = None
        try:
            self._decoder = engine = Engine(params)
        except EncoderModelError:
            self._encoders.insert(0, Encoder(params.model, params, is_alone=True))
            self.context, self.sampling_defaults = self._encoders[0].context, dict[str, Any]()
        else:
            self.params, self.context = engine.params, engine.context
            self.sampling_defaults = engine.sampling_defaults

    @property
    def _engine(self) -> Engine:
        if not self._decoder:
            raise InputError(f"{self.params.model} is an encoder, which only embeds or reranks")
        return self._decoder

    @cached_property
    def _embedder(self) -> Embedder:
        model = next((one for one in self._encoders if not one.pooler.is_scorer), None)
        if not model and self._decoder:
            return RingEmbedder(self._decoder, decoder_pooler(self._decoder.checkpoint))
        return model or self._encoders[0]

    def __enter__(self) -> Self:
        if self._decoder:
            self._decoder.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        try:
            return await asyncio.to_thread(self.__enter__)
        except asyncio.CancelledError:
            self.close()
            raise

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    @property
    def load_s(self) -> float:
        """How long the ring took to start. 0 until it has."""
        return self._decoder.load_s if self._decoder else 0.0

    @property
    def recoveries(self) -> int:
        """How often the ring has been formed again after a loss."""
        return self._decoder.status().recoveries if self._decoder else 0

    def close(self) -> None:
        """Fail open requests, let the workers go, and stop those that `local` started."""
        for encoder in self._encoders:
            encoder.close()
        if self._decoder:
            self._decoder.close()

    def wait(self) -> None:
        """Block until the ring is closed, or raise its failure when there is one."""
        self._engine.wait()

    def tokenize(self, prompt: Prompt, *, raw: bool = False, images: Any = None) -> list[int]:
        """The ids that a request with this prompt would start from. Starts no rank."""
        return self._engine.tokenize(prompt, raw=raw, images=images)

    def stream(self, prompt: Prompt, *, raw: bool = False, **sampling: Any) -> Generation:
        """Start a request. Text is one user message unless `raw`; messages or ids work too.

        `images` are paths, bytes or PIL images, which go before the text of the last message.
        """
        return self._engine.stream(prompt, raw=raw, **sampling)

    def generate(self, prompt: Prompt, *, raw: bool = False, **sampling: Any) -> Completion:
        return self.stream(prompt, raw=raw, **sampling).result()

    async def agenerate(self, prompt: Prompt, *, raw: bool = False, **sampling: Any) -> Completion:
        if not self.load_s:
            await self.__aenter__()
        schema, images = sampling.pop("json_schema", None), sampling.pop("images", None)
        if schema is not None or images is not None:  # compiling and reading take a while
            prompt = with_images(prompt, images, raw)
            prompt = await asyncio.to_thread(self._engine.prompts.prepare, prompt, raw, schema)
        return await self.stream(prompt, raw=raw, **sampling).aresult()

    def conversation(self) -> Conversation:
        return self._engine.conversation()

    def perplexity(
        self, text: str, *, progress: Callable[[int, int], None] = lambda done, windows: None
    ) -> Perplexity:
        """Over windows of `context` tokens if that option was given, and otherwise of 512."""
        return self._engine.perplexity(text, progress)

    def score(self, prompt: Prompt) -> list[float]:
        """The logprob of each token but the first. Text is taken raw, with no chat template."""
        return self._engine.score(prompt)

    def embed(
        self,
        texts: str | Sequence[str | Sequence[int]],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> Floats:
        """A row for each text or list of ids, or one vector for one string.

        They come from the first `encoder` that embeds, or else from the ring's own model.
        """
        inputs = [texts] if isinstance(texts, str) else texts
        vectors = self._embedder.embed(inputs, prompt_name, dimensions, truncate)
        return vectors.ravel() if isinstance(texts, str) else vectors

    def rerank(
        self, query: str, documents: Sequence[str], *, truncate: bool = False
    ) -> list[float]:
        """Each document's score, from the first `encoder` that reranks. The highest fits best."""
        if not (model := next((e for e in self._encoders if e.pooler.is_scorer), None)):
            raise InputError("this ring has no reranker; give one as its encoder option")
        return model.rerank(query, documents, truncate)

    def ranks(self) -> list[RankReport]:
        """Each rank's layers, backend, traffic and memory so far."""
        return self._engine.ranks()
