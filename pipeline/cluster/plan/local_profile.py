"""Measuring the rank that this process is, for its own planner or for one elsewhere."""

import contextlib
import json
import logging
import math
import os
import platform
import shutil
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from pipeline.address import Address, parse_address
from pipeline.cluster.experts.pattern import patterns_of
from pipeline.cluster.failures import reason_of
from pipeline.cluster.protocol import (
    Description,
    ExchangePort,
    ExchangeRequest,
    LinkRequest,
    LinkTimes,
    PlanTag,
    Refused,
    Sample,
    Tag,
    TimingRequest,
    Timings,
)
from pipeline.cluster.transport import group_link
from pipeline.cluster.transport.endpoint import Endpoint
from pipeline.cluster.weights.cache import limit_for
from pipeline.comm.calls import Call
from pipeline.comm.keys import key_of
from pipeline.comm.network import resolve
from pipeline.comm.probe import LinkSpeed, measure, round_trips, still_holds
from pipeline.comm.reactor import PeerId
from pipeline.comm.schema import Body
from pipeline.comm.wire import Message
from pipeline.errors import DeviceError, RingError
from pipeline.kernels.choose import cpu_ops, gpu_ops, threads_per_rank
from pipeline.kernels.gpus import Gpu, gpu_of, has_native_ops, working_gpu
from pipeline.model.files.blob import Extent
from pipeline.model.files.disk_reader import AlignedFiles, Buffer
from pipeline.params import ContextParams
from pipeline.system.cache import cache_folder, key_for, write_atomically
from pipeline.system.files import scratch
from pipeline.system.memory import free_memory, host_id, landing, rss
from pipeline.system.topology import allowed_processors, usable_cores

from .machines import Machine, Speeds
from .speeds import time_apart, time_ops

log = logging.getLogger(__name__)

Check = Callable[[], None]  # runs during a wait, and may raise to stop it

VERSION = 1
WEEK_S = 7 * 24 * 3600.0
_DISTURBED_S = 600.0  # how long a figure is kept that was taken on a busy machine
_SUSTAINED = 0.85  # of a drive's rate in a short burst, over a small file
_LARGEST_PROBE = 1 << 20
_LEAST_SAMPLE = 1 << 22
_LINK_TIMEOUT_S = 5.0
_EXCHANGE_S = 1.0  # for a rank that has said that it listens
_MAX_WAITING = 16

_PIECE, _THREADS = 1 << 19, 8  # about as experts are read
_IMAGE_PIECE, _IMAGE_THREADS = 4 << 20, 2  # and the images of layers, which can be twice as fast
_FILE_BYTES = 64 << 20
_SECONDS = 0.3


class Record:
    """Some positive figures about `subject`, kept between runs in a small JSON file.

    A damaged, old or foreign file reads as absent.
    """

    def __init__(
        self, cache_dir: str | None, kind: str, subject: Sequence[object], names: Sequence[str]
    ) -> None:
        key = key_for(socket.gethostname(), *subject)  # hosts may share a home folder
        self.path = cache_folder("profiles", cache_dir) / f"{kind}-{key}.json"
        self._names = names

    def load(self) -> list[float] | None:
        try:
            with self.path.open("rb") as file:
                record = json.loads(file.read(1 << 16))
            figures = [float(record["figures"][name]) for name in self._names]
            current = record["version"] == VERSION and 0 < record["until"] - time.time() <= WEEK_S
        except (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError):
            return None
        return figures if current and all(0 < value < math.inf for value in figures) else None

    def save(self, figures: Sequence[float], for_s: float = WEEK_S) -> None:
        named = dict(zip(self._names, figures, strict=True))
        record = {"version": VERSION, "until": int(time.time() + for_s), "figures": named}
        write_atomically(self.path, json.dumps(record).encode())
        with suppress(OSError):
            for other in self.path.parent.glob("*.json"):
                if other.stat().st_mtime < time.time() - WEEK_S:
                    other.unlink()


class LocalProfiler:
    """Describes and times this rank.

    Make it before any weights are loaded, or give `idle_rss`: what the process takes beyond that
    counts as free.
    """

    def __init__(self, params: ContextParams, idle_rss: int | None = None) -> None:
        has_gpu = gpu_of(params) is not None  # its driver is part of the idle process
        self._params, self._idle = params, idle_rss or rss()
        self._threads = threads_per_rank(params)
        self._native = has_native_ops() and (has_gpu or params.backend != "torch")
        self._repacks = params.layer_images == "off" or not self._native
        processor = platform.machine(), os.cpu_count(), usable_cores(), allowed_processors()
        self._setup = key_for(processor, os.environ.get("PIPELINE_ISA"), self._threads)

    def describe(self) -> Description:
        params, held = self._params, max(rss() - self._idle, 0)
        gpu = working_gpu(params)
        device_pool = {f"{host_id()}/{gpu.info.identity}": gpu.memory()} if gpu else {}
        if gpu and gpu.info.shares_memory:  # where its buffers may not count as the process's
            held = max(held, gpu.device.allocated())
        patterns = patterns_of(params) if params.expert_residency == "peer" else {}
        return Description(
            host=host_id(),
            setup=key_for(self._setup, self._native, gpu and self._kind_of(gpu)),
            pools={name: free + held for name, free in free_memory().items()},
            device_pool=device_pool,
            max_memory=params.max_memory or 0,
            idle=self._idle,
            threads=self._threads,
            cores=psutil.cpu_count(logical=False) or os.cpu_count() or 1,
            gpu_layers=-1 if params.gpu_layers is None else params.gpu_layers,
            gpu_is_optional=bool(gpu and gpu.is_optional),
            gpu_shares_memory=bool(gpu and gpu.info.shares_memory),
            cpu_moe=params.keeps_experts_on_cpu,
            expert_cache=params.expert_cache or 0,
            expert_slots=params.expert_slots or 0,
            prefetch=params.prefetch == "on",
            repacks=self._repacks,
            has_model=bool(params.model),
            storage=0 if params.model else storage_for(params),
            expert_peers=list(patterns),
            expert_patterns=list(patterns.values()),
            can_group=self._native and params.may_be_grouped,
        )

    def time_machine(
        self, sample: Sample | None, has_experts: bool, fresh: bool, check: Check
    ) -> Timings:
        """Times this rank's drive, and with a sample also its CPU and its GPU."""
        params, speeds, processor = self._params, Speeds(), Speeds()
        if sample:
            speeds = processor = self._speeds(None, sample, fresh, check)
        if sample and (gpu := working_gpu(params)):
            speeds = self._speeds(gpu, sample, fresh, check)

        as_images = not (has_experts or self._repacks)
        place = _streamed_from(params, as_images)
        record = Record(params.cache_dir, "disk", [_drive_of(place), as_images], ["bytes_per_s"])
        if fresh or not (rate := record.load()):
            try:
                record.save(rate := [_SUSTAINED * time_disk(place, as_images)])
            except (OSError, RingError) as error:
                log.warning("the disk of %s cannot be timed, so the plan guesses: %s", place, error)
                rate = [Machine.disk]
        if params.disk_rate and params.disk_rate < rate[0]:
            disk, drive = float(params.disk_rate), ""
        else:
            disk, drive = rate[0], f"{host_id()}/{_drive_of(place)}"
        return Timings(speeds=speeds, processor=processor, disk=disk, drive=drive)

    def _kind_of(self, gpu: Gpu) -> tuple[object, ...]:
        info = gpu.info
        return info.name.partition(":")[0], info.model, info.driver, self._params.uses_torch

    def _speeds(self, gpu: Gpu | None, sample: Sample, fresh: bool, check: Check) -> Speeds:
        """The speeds of this GPU, or with None of the CPU."""
        native, device = self._native and not gpu, self._kind_of(gpu) if gpu else ("cpu", None)

        def record(size: int) -> Record:
            subject = self._setup, native, *device, *sample._replace(size=size)
            return Record(self._params.cache_dir, "speeds", subject, Speeds._fields)

        size = self._room_for(sample.size, native, gpu)
        if not fresh and (figures := record(sample.size).load() or record(size).load()):
            return Speeds(*figures)
        try:
            if native:
                timed = time_apart(self._threads, sample._replace(size=size), check)
            else:
                ops = gpu_ops(gpu, self._params) if gpu else cpu_ops("torch", self._threads)
                timed = time_ops(ops, sample._replace(size=size), gpu is not None)
        except (OSError, MemoryError, RuntimeError, DeviceError) as error:
            name = gpu.info.name if gpu else "this machine"
            log.warning("%s cannot be timed, so the plan guesses its speed: %s", name, error)
            return Speeds()
        record(size).save(timed.speeds, _DISTURBED_S if timed.disturbed else WEEK_S)
        return timed.speeds

    def _room_for(self, size: int, apart: bool, gpu: Gpu | None) -> int:
        """The sample is halved until it fits beside what this rank holds."""
        cap = (self._params.max_memory or 1 << 62) - (self._idle if apart else rss())
        room = min(cap, min(free_memory().values()) // 2)
        room = min(room, gpu.memory(with_held=False) // 2) if gpu else room
        while size > max(room, _LEAST_SAMPLE):
            size //= 2
        return size

    def call(self, address: str, timeout: float, check: Check) -> Call:
        """A call to the same one of a host's addresses as the ring dials."""
        host, port = parse_address(address)
        dial = Address(str(resolve(host)[0]), port)
        return Call(dial, key_of(self._params), timeout, check, name=address)

    def time_link(self, address: str, fresh: bool, check: Check) -> LinkSpeed:
        """A link's speed. A cached figure is used only if a few short messages bear it out."""
        subject = address, key_of(self._params) is None
        record = Record(self._params.cache_dir, "link", subject, LinkSpeed._fields)
        with self.call(address, _LINK_TIMEOUT_S, check) as call:
            round_trip, known = round_trips(call, Tag.PROBE), None if fresh else record.load()
            if known and still_holds(LinkSpeed(*known), round_trip):
                return LinkSpeed(*known)
            link = measure(round_trip, largest=_LARGEST_PROBE)
        record.save(link)
        return link

    def time_exchange(self, asked: ExchangeRequest, check: Check) -> LinkSpeed:
        """With a rank that expects it. This is never cached, so it shows that the port is open."""
        host, port = parse_address(asked.address[:300])
        other = group_link.member_at(
            asked.address, Address(str(resolve(host)[0]), port), asked.port
        )
        pair = group_link.connect(0, [other, other], asked.secret, None, False, _EXCHANGE_S, check)
        with contextlib.closing(pair):
            return group_link.time_exchange(pair)


class Profiler:
    """Answers a planner's questions, each on a thread. Timings take turns, so none is disturbed."""

    def __init__(self, endpoint: Endpoint, params: ContextParams) -> None:
        self._endpoint, self._local_profiler = endpoint, LocalProfiler(params)
        self._places = threading.BoundedSemaphore(_MAX_WAITING)
        self._turn = threading.Lock()
        self._closed = False
        self._listener: group_link.Listener | None = None
        for tag in PlanTag:
            endpoint.route(tag, self._take)

    def close(self) -> None:
        self._closed = True

    def _check(self) -> None:
        if self._closed:
            raise RingError("the rank is closing")

    def _take(self, caller: PeerId, message: Message) -> None:
        job = self._job(message)
        if not self._places.acquire(blocking=False):
            raise RingError(f"{_MAX_WAITING} measurements are waiting here already")
        arguments = caller, message.tag, job
        threading.Thread(target=self._answer, args=arguments, name="profile", daemon=True).start()

    def _job(self, message: Message) -> Callable[[], Body]:
        """Checks the question now, and gives the work that answers it."""
        if message.tag == PlanTag.DESCRIBE:
            return self._local_profiler.describe
        if message.tag == PlanTag.TIME_MACHINE:
            return partial(self._time_machine, message.read(TimingRequest))
        if message.tag == PlanTag.EXPECT_EXCHANGE:
            return partial(self._expect_exchange, message.read(ExchangeRequest))
        if message.tag == PlanTag.TIME_EXCHANGE:
            pair = message.read(ExchangeRequest)
            return lambda: LinkTimes(*self._local_profiler.time_exchange(pair, self._check))
        asked = message.read(LinkRequest)
        address = str(parse_address(asked.address[:300]))
        if message.tag == PlanTag.EXPECT:
            return partial(self._expect, address)
        return lambda: LinkTimes(*self._local_profiler.time_link(address, asked.fresh, self._check))

    def _time_machine(self, asked: TimingRequest) -> Body:
        with self._turn:
            return self._local_profiler.time_machine(
                asked.sample, asked.has_experts, asked.fresh, self._check
            )

    def _expect(self, address: str) -> Body:
        self._endpoint.address_book.admit("profile", [address])
        return Body()

    def _expect_exchange(self, asked: ExchangeRequest) -> Body:
        """Listen for a while. The caller is the head if it has no address."""
        endpoint, deadline = self._endpoint, time.monotonic() + 2 * _EXCHANGE_S
        if asked.address:
            self._expect(str(parse_address(asked.address[:300])))
        if self._listener:
            self._listener.close()
        listener = group_link.Listener(endpoint.address_book, endpoint.params.exchange_ports)
        self._listener = listener

        def check() -> None:
            if self._closed or time.monotonic() > deadline:
                raise RingError("no rank has come to time the exchange")

        def answer() -> None:
            members = [group_link.Member("the caller", endpoint.address_book.listen)] * 2
            with suppress(RingError, OSError, ValueError):  # the caller reports it
                with contextlib.closing(listener):
                    pair = group_link.connect(1, members, asked.secret, listener, False, 0, check)
                with contextlib.closing(pair):
                    group_link.answer_timing(pair)

        threading.Thread(target=answer, name="profile", daemon=True).start()
        return ExchangePort(listener.port)

    def _answer(self, caller: PeerId, tag: str, job: Callable[[], Body]) -> None:
        try:
            answer = job()
        except Exception as error:  # the caller would otherwise wait for nothing
            tag, answer = Tag.REFUSED, Refused(reason_of(error))
        finally:
            self._places.release()
        reactor = self._endpoint.reactor
        reactor.call_soon(partial(reactor.reply, caller, tag, answer))


def _streamed_from(params: ContextParams, as_images: bool) -> Path:
    """Experts come from the model's own file, and the images of layers from the cache's folder."""
    with contextlib.suppress(OSError, ValueError):
        if params.model and not as_images:
            model = Path(params.model).expanduser()
            files = list(model.iterdir()) if model.is_dir() else [model]
            largest = max(files, key=lambda file: file.stat().st_size)
            if largest.stat().st_size >= _FILE_BYTES:
                return largest
    return cache_folder("layers", params.cache_dir)


def _existing(path: Path) -> Path:
    """The path if it exists, or else the nearest folder above it that does."""
    return next(filter(os.path.exists, (path, *path.absolute().parents)))


def _drive_of(path: Path) -> int:
    return _existing(path).stat().st_dev


def storage_for(params: ContextParams) -> int:
    """The bytes that a rank's cache of weights may grow to."""
    folder, free, used = cache_folder("weights", params.cache_dir), 0, 0
    with contextlib.suppress(OSError):
        free = shutil.disk_usage(_existing(folder)).free
        used = sum(file.stat().st_size for file in folder.rglob("*"))
    return limit_for(params.cache_limit, used, free)


def time_disk(place: Path, as_images: bool) -> float:
    """Bytes a second, past the page cache: of a file, or of a temporary one in a folder."""
    if place.is_file():
        return _time_reads(place, as_images)
    place.mkdir(parents=True, exist_ok=True)
    with scratch(place) as (path, file):
        piece, began = os.urandom(_PIECE), time.monotonic()
        while not file.tell() or (file.tell() < _FILE_BYTES and time.monotonic() - began < 1):
            file.writelines([piece] * (_FILE_BYTES // 4 // _PIECE))
            os.fsync(file.fileno())  # so that a slow drive is found out in time
        return _time_reads(path, as_images)


class _OnHugePages(Buffer):
    def __init__(self) -> None:
        self._bytes = np.frombuffer(landing(_IMAGE_PIECE), np.uint8)
        self._bytes.fill(0)


def _time_reads(path: Path, as_images: bool) -> float:
    piece, threads = (_IMAGE_PIECE, _IMAGE_THREADS) if as_images else (_PIECE, _THREADS)
    pieces, files = max(path.stat().st_size // piece, 1), AlignedFiles(piece)
    buffers = [_OnHugePages() if as_images else Buffer() for _ in range(threads)]

    def read(thread: int) -> int:
        count = 0
        while not count or time.perf_counter() - began < _SECONDS:
            offset = (thread + count * threads) % pieces * piece
            files.read(Extent(path, offset, piece), buffers[thread])
            count += 1
        return count * piece

    with contextlib.closing(files), ThreadPoolExecutor(threads) as pool:
        began = time.perf_counter()
        return sum(pool.map(read, range(threads))) / (time.perf_counter() - began)
