"""PoCL's device, made to look like a card, and to fail on cue."""

import os
import time
from pathlib import Path

from pipeline.cluster.plan import local_profile as local_profiler
from pipeline.cluster.plan.machines import Speeds
from pipeline.cluster.plan.speeds import Timed
from pipeline.errors import DeviceError
from pipeline.kernels import gpus
from pipeline.kernels.gpu import device, opencl
from pipeline.kernels.gpu.device import Launch, variant

GIB = 1 << 30
_SPIN = variant(str(Path(__file__).with_name("spin.h")), "spin", THREADS=1)
_devices, _open = opencl.devices, opencl.open_device


class StandIn:
    """Once the file `cue` is there, with a fault and a number, that many reads still succeed.

    The faults are `memory` (one allocation is refused), `full` (all are), `lost`, `stuck`, `spin`
    (a real kernel never returns), `hang` (the driver itself never returns) and `wrong`.
    """

    def __init__(self, real, info, cue):
        self._device, self.info, self._cue = real, info, cue and Path(cue)
        self._reads, self._failure = 0, None

    def __getattr__(self, name):
        if self._failure and name not in ("allocated", "free_memory"):
            raise DeviceError(self._failure)
        return getattr(self._device, name)

    def free_memory(self):
        return self.info.memory - self._device.allocated()

    def allocate(self, size):
        if (fault := self._fault()) in ("memory", "full") or size > self.free_memory():
            if fault == "memory":
                self._cue.unlink()
            raise DeviceError(f"{self.info.name} is out of memory")
        return self.__getattr__("allocate")(size)

    def read(self, *place):
        fault = self._fault()
        self._reads += fault is not None
        if fault == "hang":
            time.sleep(1e6)
        if fault == "spin":
            self._spin()
        if fault in ("lost", "stuck"):
            self._failure = f"{self.info.name} is {fault}"
        data = self.__getattr__("read")(*place)
        data[0] ^= fault == "wrong"
        return data

    def _spin(self):
        """The kernel's first run ends, and so compiles it before the patience is cut."""
        kernel, flag = self.compile(_SPIN), self._device.allocate(4)
        self.zero(flag, 0, 4)
        self.launch(Launch(kernel, (1, 1), (flag, 0)))
        self.wait()
        device.PATIENCE_S = 0.5
        self.launch(Launch(kernel, (1, 1), (flag, 1)))

    def _fault(self):
        if not (self._cue and self._cue.exists()):
            return None
        fault, reads = self._cue.read_text().split()
        return fault if self._reads >= int(reads) else ""


def install(set_=setattr, cue=None, memory=8 * GIB, cards=1, driver="stand-in"):
    """For a test, give monkeypatch.setattr. A new `driver` has passed no check."""
    card = _devices()[0]._replace(is_cpu=False, shares_memory=False, memory=memory, driver=driver)
    infos = [card._replace(name=f"opencl:{at}", identity=f"card {at}") for at in range(cards)]
    set_(opencl, "devices", lambda: infos)
    set_(opencl, "open_device", lambda at: StandIn(_open(0), infos[at], cue))
    set_(gpus, "likely_hosts", lambda: ["opencl"])
    set_(gpus, "NO_GPU_VARIABLE", f"not set in {os.getpid()}")
    set_(local_profiler, "time_ops", lambda *_: Timed(Speeds(1e12, 1e14), False))
    set_(local_profiler, "time_apart", lambda *_: Timed(Speeds(), False))
    set_(local_profiler, "time_disk", lambda *_: 1e9)


def setup(**settings):
    """The same for a process that a test launches."""
    return f"from tests.devices.stand_in import install; install(**{settings!r})"
