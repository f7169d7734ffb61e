"""Gets the rows of the running requests' images from the tower, and puts them in batches.

The tower runs on a thread of its own, one image at a time, and only for rows that are yet to be
sent: the prefix cache spares it too. A request goes on as far as its first missing row.
"""

import logging
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from pipeline.batch import Batch, Images
from pipeline.errors import DeviceError, InputError, PipelineError
from pipeline.kernels.choose import cpu_ops, draft_fits_gpu, gpu_ops
from pipeline.kernels.gpus import working_gpu
from pipeline.kernels.interface import Floats
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.config import ModelConfig
from pipeline.model.tokenizer.image_parts import ImageError
from pipeline.model.vision import PreparedImage, Tower, Vision, open_vision
from pipeline.options import shown_size
from pipeline.params import ContextParams
from pipeline.progress import Progress

from .prompt_images import Position
from .request import Request
from .request_queue import RequestQueue

log = logging.getLogger(__name__)

# Rows are kept for this many of the largest images, within these bytes, and always for one.
_KEPT_IMAGES, _KEPT_BYTES = 16, 256 << 20

_Key = tuple[str, bytes]  # a user, since no two share anything, and an image's digest


class _UnwantedError(Exception):
    """No open request has the image any more."""


def find_vision(checkpoint: Checkpoint, params: ContextParams) -> Vision | str:
    """How the model takes images, or the reason why it takes none. No weight is read."""
    if params.vision == "off":
        return "this ring takes no images, since it has --vision off"
    try:
        return open_vision(checkpoint, params.mmproj, params.image_tokens)
    except PipelineError as error:
        if params.vision == "on" or params.mmproj:
            raise
        return str(error)


class ImageEncoder:
    """The tower, which loads with its first image, and the head's memory for images."""

    def __init__(self, vision: Vision, config: ModelConfig, params: ContextParams) -> None:
        self.vision, self._params = vision, params
        self.row_bytes = 4 * config.hidden * (1 + vision.deepstack)
        largest = vision.most_rows * self.row_bytes
        self.kept_bytes = max(min(_KEPT_IMAGES * largest, _KEPT_BYTES), largest)
        self.size = vision.memory(params.quant) + self.kept_bytes
        self.is_optional = params.vision == "auto"
        self._may_use_gpu = True
        self.refusal = ""  # why it takes no images after all
        self.gpu_size = 0  # the part of `size` that is on the head's GPU
        self._tower: Tower | None = None

    def place(self, draft: int) -> None:
        """The tower goes on the head's GPU if it fits the drafters' share, beside `draft` bytes."""
        tower = self.size - self.kept_bytes
        self.gpu_size = tower if draft_fits_gpu(self._params, draft + tower) else 0

    def give_way(self) -> None:
        """Free the tower for good, or never load it."""
        self.refusal = (
            f"this ring takes no images: the model's layers need the {shown_size(self.size)} of "
            "memory that its vision tower would. --vision on keeps that free all the same"
        )
        log.warning("%s", self.refusal)
        self.close()

    def close(self) -> None:
        self._tower = None

    def encode(self, image: PreparedImage, check: Callable[[], None]) -> Floats:
        """One thread at a time may call this. `check` may raise to stop it."""
        if self.refusal:
            raise InputError(self.refusal)
        try:
            rows = self._encode(image, check)
        except DeviceError as error:
            log.warning("the vision tower goes on with the CPU: %s", error)
            self._tower, self._may_use_gpu = None, False
            rows = self._encode(image, check)
        if not np.isfinite(rows).all():
            raise PipelineError("the vision tower produced a NaN or an infinity for this image")
        return rows

    def _encode(self, image: PreparedImage, check: Callable[[], None]) -> Floats:
        if not (tower := self._tower):
            params = self._params
            gpu = working_gpu(params) if self.gpu_size and self._may_use_gpu else None
            with Progress("loading the vision tower"):
                ops = gpu_ops(gpu, params) if gpu else cpu_ops(params.backend, params.threads)
                tower = self._tower = self.vision.tower(ops, params.quant, check)
        with Progress("reading an image"):
            return tower.encode(image, check)


def room_on_head(draft: int, encoder: ImageEncoder | None) -> tuple[int, int]:
    """The arguments of Planner.reserve, for a drafter of so many bytes and for images."""
    if not encoder:
        return draft, 0
    encoder.place(draft)
    return draft + encoder.gpu_size, encoder.size - encoder.gpu_size


@dataclass
class _Job:
    key: _Key
    thread: threading.Thread | None = None
    is_wanted: bool = True


class ImageFeed:
    """It belongs to the head's compute thread, but for `close`."""

    def __init__(self, encoder: ImageEncoder, requests: RequestQueue) -> None:
        self._encoder, self._vision, self._requests = encoder, encoder.vision, requests
        self.open: dict[Request, None] = {}  # those that have images, the oldest first
        self._rows: dict[_Key, Floats] = {}  # the least recently used first
        self._job: _Job | None = None

    def supply(self) -> bool:
        """Tell each request how far it can go, and start the tower. Can any now go further?"""
        self.open = {one: None for one in self.open if one in self._requests.scheduled}
        running, in_use, missing, has_news = self._requests.running, set[_Key](), [], False
        for request in self.open:
            if request.images and request in running:
                ready = math.inf
                for run in request.images.after(request.sent):
                    if (key := (request.user, run.image.digest)) not in self._rows:
                        ready = run.start
                        missing.append((ready > request.sent, key, run.image))
                        break
                    in_use.add(key)
                has_news |= ready > request.ready
                request.ready = ready
        if self._job:
            self._job.is_wanted = bool(self._users_of(self._job.key))
        elif missing:
            _, key, image = min(missing, key=lambda one: one[0])  # first, for one that is held up
            if self._make_room(image.rows * self._encoder.row_bytes, in_use):
                self._job = job = _Job(key)
                job.thread = threading.Thread(
                    None, self._encode, "tower", (job, image), daemon=True
                )
                job.thread.start()
        return has_news

    def fill(self, batch: Batch, x: Floats) -> Batch:
        """Put images' rows in place of their embeddings. Returns the batch, which says so."""
        requests = {one.sequence: one for one in self.open if one in self._requests.running}
        if not any(span.sequence in requests for span in batch.spans):
            return batch
        vision, ids, first = self._vision, list(batch.ids), 0
        runs, added, positions = [], [], list[Position]()
        for sequence, start, tokens, _ in batch.spans:
            request = requests.get(sequence)
            images = request.images if request else None
            for run in images.within(start, start + tokens) if images else ():
                assert request
                at, count = first + run.start - start, run.stop - run.start
                key = request.user, run.image.digest
                self._rows[key] = rows = self._rows.pop(key)
                own, *more = np.hsplit(rows[run.row : run.row + count], 1 + vision.deepstack)
                x[at : at + count] = np.tile(own, x.shape[1] // own.shape[1])
                if ids:
                    ids[at : at + count] = [vision.layer_id] * count
                runs.append((at, count))
                added.append(more)
            if images and images.has_axes:
                positions += images.positions(start, start + tokens)
            elif vision.rope_sections:
                positions += ((one, one, one) for one in range(start, start + tokens))
            first += tokens
        if not (runs or positions):
            return batch
        deepstack = tuple(np.concatenate(one).tobytes() for one in zip(*added, strict=True))
        _, height, width = vision.rope_sections or (0, 0, 0)
        marks = Images(tuple(runs), vision.both_ways, tuple(positions), (height, width), deepstack)
        return batch._replace(images=marks, ids=tuple(ids))

    def close(self) -> None:
        """Once the engine has ended, which stops the tower at its next layer."""
        if (job := self._job) and job.thread and job.thread.is_alive():
            job.thread.join(0.5)
        self._rows = {}
        self._encoder.close()

    def _users_of(self, key: _Key) -> list[Request]:
        user, digest = key
        return [
            one
            for one in self.open
            if one.user == user
            and one.images
            and any(run.image.digest == digest for run in one.images.runs)
        ]

    def _make_room(self, size: int, in_use: set[_Key]) -> bool:
        """If not, the rows in use are about to be sent, and can then go."""
        free = self._encoder.kept_bytes - size
        if in_use and sum(self._rows[key].nbytes for key in in_use) > free:
            return False
        held = sum(rows.nbytes for rows in self._rows.values())
        for key in [key for key in self._rows if key not in in_use]:
            if held > free:
                held -= self._rows.pop(key).nbytes
        return True

    def _encode(self, job: _Job, image: PreparedImage) -> None:
        """On the tower's thread."""

        def check() -> None:
            if not job.is_wanted or self._requests.ended.done():
                raise _UnwantedError

        outcome: Floats | PipelineError | None = None
        try:
            outcome = self._encoder.encode(image, check)
        except _UnwantedError:
            pass
        except InputError as error:
            outcome = ImageError(str(error))
        except PipelineError as error:
            outcome = error.with_traceback(None)
        except Exception as error:
            log.debug("the vision tower failed", exc_info=True)
            outcome = PipelineError(f"the vision tower failed ({type(error).__name__}: {error})")
        self._requests.inbox.put(partial(self._finish, job.key, outcome))

    def _finish(self, key: _Key, outcome: Floats | PipelineError | None) -> None:
        self._job = None
        if isinstance(outcome, PipelineError):
            for request in self._users_of(key):
                self._requests.fail(request, outcome)
        elif outcome is not None:
            self._rows[key] = outcome
