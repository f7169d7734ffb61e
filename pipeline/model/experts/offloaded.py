"""Routed experts on the CPU, for a layer that runs on a GPU."""

from collections.abc import Callable

from pipeline.kernels.interface import Array, Ops
from pipeline.kernels.interface.experts import Routes

from .store import ExpertStore


class OffloadedExperts:
    """An ExpertStore for a GPU's ops that hands the work to a store on the CPU."""

    def __init__(self, gpu: Ops, cpu: Ops, store: ExpertStore) -> None:
        self._gpu, self._cpu, self._store = gpu, cpu, store

    def run(self, h: Array, routes: Routes, add_to: Array, only: range | None = None) -> Array:
        gpu, cpu = self._gpu, self._cpu
        h, add_to = cpu.upload(gpu.download(h)), cpu.upload(gpu.download(add_to))
        return gpu.upload(cpu.download(self._store.run(h, self._fetch(routes), add_to, only)))

    def foresee(self, choose: Callable[[Array], Routes]) -> None:
        self._store.foresee(lambda x: self._fetch(choose(self._gpu.upload(self._cpu.download(x)))))

    def _fetch(self, routes: Routes) -> Routes:
        gpu = self._gpu
        return self._cpu.upload_routes(gpu.download_ids(routes), gpu.download(routes.weights))
