"""The service that measures a worker for a head's planner."""

from ...params import ContextParams
from ..port import Port


class Profiler:
    def __init__(self, port: Port, params: ContextParams) -> None:
        self._port, self._params = port, params

    def close(self) -> None:
        pass
