"""One rank's shard of the model: its layers on their devices, and their sequences' state."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pipeline.batch import Batch
from pipeline.errors import DeviceError, RingError, StateError
from pipeline.kernels.choose import cpu_ops, gpu_ops, threads_per_rank
from pipeline.kernels.gpus import gpu_of
from pipeline.kernels.group import Group
from pipeline.kernels.interface import Floats, Ops
from pipeline.params import ContextParams
from pipeline.placement import Assignment
from pipeline.progress import LAYERS, Progress

from .checkpoint import Checkpoint
from .config.feed_forward import ExpertsConfig
from .embedding_and_lm_head import EmbeddingAndLmHead, LmHead
from .experts import ExpertStore, OffloadedExperts, ResidentExperts, StoreMaker
from .loader import Loader
from .stage import Stage
from .state.sequences import Sequences
from .streaming.streamer import Streamer, streamer_for

log = logging.getLogger(__name__)

Work: TypeAlias = tuple[Batch, Floats]  # a batch and its activations
# Is told a batch, its activations after some number of layers, that number, and if it is all.
Observer: TypeAlias = Callable[[Batch, Floats, int, bool], None]


class LayerOps(NamedTuple):
    """The ops of each layer, and of its routed experts."""

    layers: dict[int, Ops]
    experts: dict[int, Ops]


class Backends:
    """A rank's ops for the CPU and the GPU. Making this fails if a named device is not there."""

    def __init__(self, params: ContextParams) -> None:
        self.params = params
        self.gpu = gpu_of(params)
        if not self.gpu:
            self.cpu = cpu_ops(params.backend, params.threads)
            if params.gpu_layers or params.cpu_moe:
                flag = "--gpu-layers" if params.gpu_layers else "--cpu-moe"
                log.warning("%s changes nothing, since this rank has no GPU to use", flag)

    @cached_property
    def cpu(self) -> Ops:
        return cpu_ops(None, self.params.threads)

    @property
    def device(self) -> Ops:
        """The ops of the GPU, or of the CPU if the rank has none that works."""
        return self._on_gpu if self.gpu and not self.gpu.failure else self.cpu

    @cached_property
    def _on_gpu(self) -> Ops:
        assert self.gpu
        return gpu_ops(self.gpu, self.params)

    def assign(self, assignment: Assignment, illegal_cuts: Collection[int] = ()) -> LayerOps:
        """Put layers on the GPU as the plan says, or where it is silent, as the flags do."""
        layers, count = assignment.layers, assignment.gpu_layers
        with_experts = assignment.gpu_experts
        if count and self.gpu and self.gpu.failure:  # the plan is older than the fault
            raise DeviceError(self.gpu.failure)
        if count is None:
            count = self.params.gpu_layers
            with_experts = 0 if self.params.keeps_experts_on_cpu else None
        while count and count < len(layers) and layers[count] in illegal_cuts:
            count -= 1
        first = layers[:count]

        def ops_with(on_device: Sequence[int]) -> dict[int, Ops]:
            chosen = set(on_device)
            return {layer: self.device if layer in chosen else self.cpu for layer in layers}

        return LayerOps(ops_with(first), ops_with(first[:with_experts]))

    def retreat(self, error: Exception) -> bool:
        """Whether this is a fault of the GPU, after which the rank can go on under a new plan."""
        if not (self.gpu and isinstance(error, DeviceError)):
            return False
        return self.gpu.retreat(error, may_shrink=self.params.gpu_layers is None)


class ModelShard:
    """The loaded layers of one rank: a list of stages for each lap of the ring."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        backends: Backends,
        layers: range | Assignment,
        quant: str | None,
        cache_type: str,
        check: Callable[[], None] = lambda: None,
        *,
        stores: StoreMaker | None = None,
        reuse: "ModelShard | None" = None,
        dumped: Collection[int] = (),
    ) -> None:
        """`reuse` must be of the same model, and is closed before anything is loaded. If it has the
        same backends, the matrices that both need stay in memory, apart from routed experts.
        """
        assignment = Assignment((layers,)) if isinstance(layers, range) else layers
        ops_of, experts_of = backends.assign(assignment, checkpoint.config.illegal_cuts)
        parts = [block.feed_forward for block in checkpoint.config.blocks]
        self._experts_of = {
            layer: ops
            for layer, ops in experts_of.items()
            if isinstance(parts[layer], ExpertsConfig)
        }
        self._stores: StoreMaker = stores or ResidentExperts
        self.windows = assignment.windows
        self.threads = threads_per_rank(backends.params)
        self._quant, self._depth = quant, checkpoint.config.layers
        self._dumped = dumped
        self._observer: Observer | None = None
        self._loaders = {
            ops: Loader(checkpoint, ops, quant, check, assignment)
            for ops in dict.fromkeys([*ops_of.values(), *self._experts_of.values()])
        }
        self._last_loader = self._loaders[ops_of[assignment.layers[-1]]]
        self.backend = "+".join(ops.backend for ops in self._loaders)
        self.isa = "+".join(ops.isa for ops in self._loaders)
        self.device = " and ".join(
            f"CPU ({ops.isa})" if ops.backend == "native" else ops.isa for ops in self._loaders
        )
        self.chunk_tokens = min(ops.chunk_tokens for ops in self._loaders)
        self._laps: list[list[Stage]] = []
        self._streamer: Streamer | None = None
        self._holds_by_layer = False  # a streamed stage has several layers, which cannot be cut
        self._peak_cache_bytes = 0
        self._token_s = math.inf  # the least that one token has taken, without waiting for reads
        self._read_s = 0.0  # the longest that a window has waited for them
        try:
            if reuse:
                self._take_over(reuse, ops_of)
            checkpoint.keep_copies(checkpoint.layer_tensors(assignment.layers), quant, check)
            loaders = self._loaders.values()
            with Progress(
                "loading", len(ops_of), LAYERS, lambda: sum(load.layers for load in loaders)
            ):
                self._load(assignment, ops_of, backends.params, cache_type)
        except BaseException:
            self.close()
            raise

    @property
    def laps(self) -> int:
        return len(self.windows)

    @property
    def streams(self) -> bool:
        return self._streamer is not None

    def streaming_stats(self) -> dict[str, Any]:
        """Empty if every layer is resident."""
        return self._streamer.stats() if self._streamer else {}

    def load_ends(self) -> EmbeddingAndLmHead:
        """The embedding and output matrix, which go where the last of these layers went."""
        return EmbeddingAndLmHead(self._last_loader)

    def load_lm_head(self) -> LmHead:
        """For a rank that shares the output matrix with the head."""
        return LmHead(self._last_loader)

    def join(self, group: Group | None) -> None:
        """Gather with these members from now on."""
        for stages in self._laps:
            for stage in stages:
                stage.join(group)

    @property
    def weight_bytes(self) -> int:
        return sum(load.bytes for load in self._loaders.values())

    @property
    def cache_bytes(self) -> int:
        return sum(sequences.size for sequences in self._sequences)

    def peak_cache_bytes(self) -> int:
        self._peak_cache_bytes = max(self._peak_cache_bytes, self.cache_bytes)
        return self._peak_cache_bytes

    def forget_all(self) -> None:
        self._peak_cache_bytes = 0
        for sequences in self._sequences:
            sequences.clear()

    def sequences_of(self, layer: int) -> Sequences:
        for sequences in self._sequences:
            if layer in sequences:
                return sequences
        raise StateError(f"this rank has no layer {layer}")

    @contextmanager
    def observed(self, observer: Observer) -> Iterator[None]:
        """Meanwhile, `observer` is shown the activations that --dump-layers asks for."""
        self._observer = observer
        try:
            yield
        finally:
            self._observer = None

    def forward(self, batch: Batch, x: Floats) -> Floats:
        """Run the window of the batch's lap. Even a batch with no spans must go through each."""
        return self._run([(batch, x)])[0]

    def forward_all(self, waiting: Sequence[Work]) -> Iterator[Work]:
        """Run several batches, in groups that share one read of each streamed layer.

        Each lap keeps its order. A batch that joins a group delays those before it, and the next
        rank with them. So a group grows only while computing it is quicker than another read.
        """
        if not self._streamer or self._holds_by_layer:
            for batch, x in waiting:
                yield batch, self.forward(batch, x)
            return
        left = list(waiting)
        while left:
            group, tokens = [0], left[0][0].tokens
            for index, (batch, _) in enumerate(left[1:], start=1):
                if self._token_s < math.inf and tokens * self._token_s > self._read_s:
                    break
                if batch.lap == left[0][0].lap:
                    group.append(index)
                    tokens += batch.tokens
            work = [left.pop(index) for index in reversed(group)][::-1]
            yield from zip((batch for batch, _ in work), self._run(work), strict=True)

    def close(self) -> None:
        """Free the layers, and stop reading."""
        if self._streamer:
            self._streamer.close()
        self._streamer, self._laps = None, []
        for load in self._loaders.values():
            load.held = {}

    @property
    def _sequences(self) -> list[Sequences]:
        return [stage.sequences for stages in self._laps for stage in stages]

    def _store(self, load: Loader, layer: int, config: ExpertsConfig) -> ExpertStore:
        home = self._loaders[self._experts_of[layer]]
        store = self._stores(home, layer, config)
        return store if home is load else OffloadedExperts(load.ops, home.ops, store)

    def _take_over(self, old: "ModelShard", ops_of: dict[int, Ops]) -> None:
        config = self._last_loader.config
        for ops, load in self._loaders.items():
            earlier = old._loaders.get(ops)
            if earlier and (old._quant, earlier.share) == (self._quant, load.share):
                names = set(config.end_tensors() if load is self._last_loader else ())
                names.update(*(config.layer_tensors(i) for i in ops_of if ops_of[i] is ops))
                if earlier.output_cut or load.output_cut:
                    names -= set(config.end_tensors())
                held = earlier.held
                load.held = {name: held[name] for name in names & held.keys()}
        old.close()

    def _load(
        self, assignment: Assignment, ops_of: dict[int, Ops], params: ContextParams, cache_type: str
    ) -> None:
        """Where only some layers are on a GPU, the budget is for the others alone."""
        last = self._last_loader
        layers = [layer for layer, ops in ops_of.items() if self._loaders[ops] is last]
        streamer = self._streamer = streamer_for(last, layers, assignment, params)
        views = streamer.views if streamer else {}
        for name in views:
            last.held.pop(name, None)
        tied = last.config.illegal_cuts
        self._holds_by_layer = bool(streamer) and not tied.isdisjoint(layers)
        with last.diverted(lambda stored: views.get(stored.name)):
            for window in self.windows:
                # A streamed layer is a stage, so that several batches can pass it in a row.
                cuts = [
                    layer
                    for layer in window[1:]
                    if (streamer and layer not in tied)
                    or ops_of[layer] is not ops_of[layer - 1]
                    or layer in self._dumped
                ]
                stages = [
                    Stage(self._loaders[ops_of[start]], range(start, stop), cache_type, self._store)
                    for start, stop in pairwise([window.start, *cuts, window.stop])
                ]
                self._laps.append(stages)
        if streamer:
            streamer.start(last.check)

    def _run(self, work: list[Work]) -> list[Floats]:
        """Run batches of one lap through its stages."""
        batches, xs = [batch for batch, _ in work], [x for _, x in work]
        if any(batch.released for batch in batches):
            self.peak_cache_bytes()
        lap, tokens = batches[0].lap, sum(batch.tokens for batch in batches)
        streamer = self._streamer if tokens else None
        began, computing = time.perf_counter(), 0.0
        if self._observer and not self.windows[lap].start:
            self._show(self._observer, batches, xs, 0)
        for stage in self._laps[lap]:
            if streamer and len(stage.layers) > 1:
                xs = [stage.forward(*one, streamer.hold) for one in zip(batches, xs, strict=True)]
            else:
                with streamer.hold(stage.layers.start) if streamer else nullcontext():
                    computing -= time.perf_counter()
                    xs = list(map(stage.forward, batches, xs))
                    computing += time.perf_counter()
            if self._observer:
                self._show(self._observer, batches, xs, stage.layers.stop)
        if streamer:
            self._token_s = min(self._token_s, computing / tokens)
            self._read_s = max(self._read_s, time.perf_counter() - began - computing)
        for x in xs:
            require_finite(x, f"layers {self.windows[lap].start} to {self.windows[lap].stop - 1}")
        return xs

    def _show(self, observer: Observer, batches: list[Batch], xs: list[Floats], layer: int) -> None:
        if layer in self._dumped:
            for batch, x in zip(batches, xs, strict=True):
                observer(batch, x, layer, layer == self._depth)


def require_finite(values: Floats, source: str) -> None:
    if np.count_nonzero(np.isfinite(values)) != values.size:  # quicker than `all` when cold
        raise RingError(f"{source} produced a NaN or an infinity. The weights may be damaged.")
