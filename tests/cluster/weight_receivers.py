"""A worker's weight receiver on a real port, in this process."""

import threading

from pipeline import ContextParams
from pipeline.cluster.protocol import PIECE_BYTES
from pipeline.cluster.transport.endpoint import Endpoint
from pipeline.cluster.weights.receiver import WeightReceiver
from pipeline.cluster.weights.sender import supply
from pipeline.comm.calls import Call
from pipeline.model.checkpoint import open_checkpoint
from tests.processes import PATIENCE, free_peers


class ListeningReceiver:
    def __init__(self, cache_dir, model=None, **options):
        peers = free_peers(2)
        params = ContextParams(model="", rank=1, peers=peers, cache_dir=cache_dir, **options)
        self.address, self._open = peers[1], True
        self._endpoint = Endpoint(params, busy=lambda run: "")
        own = model and open_checkpoint(str(model))
        self.receiver = WeightReceiver(self._endpoint, own, make_room=lambda: None)
        self.folder = cache_dir / "v1" / "weights"
        self._thread = threading.Thread(target=self._poll, daemon=True)
        self._thread.start()

    def _poll(self):
        while self._open:
            for event in self._endpoint.reactor.poll(None):
                self._endpoint.answer(event)

    def call(self):
        return Call(self.address, None, PATIENCE)

    def take(self, checkpoint, names, piece=PIECE_BYTES, strict=False, check=lambda: None):
        """The receiver's checkpoint, and the bytes that were sent for it."""
        before = self.receiver.received
        with self.call() as call:
            call.check = check
            model_hash = supply(call, checkpoint, names, piece, strict)
        return self.receiver.checkpoint(model_hash), self.receiver.received - before

    def close(self):
        if self._open:
            self._open = False
            self._endpoint.reactor.call_soon(lambda: None)
            self._thread.join()
            self.receiver.close()
            self._endpoint.reactor.close()

    def files(self):
        """The entries and parts in its cache."""
        return sorted([*self.folder.glob("entries/*"), *self.folder.glob("parts/*")])


def stored_bytes(checkpoint, names):
    return sum(at.size for _, at in {p for name in names for p in checkpoint.pieces(name)})
