"""What pipeline-run does with --serve, and with --standby, which is a worker until it serves."""

import argparse
import asyncio
import contextlib
import secrets
import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from pipeline import ContextParams, SamplingParams
from pipeline.address import Address
from pipeline.params.serve import PresetParams, ServeParams
from pipeline.server.connections import open_port

from .flags import given
from .program import Stopped

if TYPE_CHECKING:
    from pipeline.cluster.protocol import ProcessStatus


def serve(flags: argparse.Namespace, params: ContextParams, options: dict[str, Any]) -> None:
    """Serve until a signal comes. `options` are those that the user gave the ring."""
    settings = ServeParams.with_environment(**given(flags, ServeParams))
    presets = PresetParams.of(**given(flags, PresetParams))
    with contextlib.suppress(Stopped), open_port(settings) as port, contextlib.ExitStack() as stack:
        # Imported late, so that a bad address need not wait for FastAPI.
        from pipeline.cluster.worker.standby import Takeover
        from pipeline.cluster.worker.worker import Worker
        from pipeline.engine.lifecycle.monitor import summary
        from pipeline.server import app
        from pipeline.server.models import Models

        from .running import publish

        def stand_by(worker: Worker, takeover: Future[Takeover]) -> None:
            try:
                if result := worker.run():
                    takeover.set_result(result)
            except Exception as error:
                takeover.set_exception(error)

        def status() -> "ProcessStatus":
            is_worker = takeover and not takeover.done()
            model = models.params.model if models.alias else ""
            if models.engine:
                model = models.engine.checkpoint.name
            found = worker.summary() if is_worker else summary(models.status(), model)
            found.url = f"http://{address}"
            return found

        address, page_pass, takeover = Address(*port.getsockname()[:2]), "", None
        if params.standby:
            page_pass, takeover = secrets.token_hex(16), Future[Takeover]()
            takeover.set_running_or_notify_cancel()
            worker = Worker(params, options, server=(address, page_pass))
            thread = threading.Thread(target=stand_by, args=[worker, takeover], daemon=True)
            thread.start()
            stack.callback(thread.join, 2)
            stack.callback(worker.stop)
        system = getattr(flags, "system", None)
        models = Models(options, presets, given(flags, SamplingParams), system, takeover)
        publish(status)
        # Not asyncio.run, which at its end would wait for a thread that is deep in a download.
        asyncio.new_event_loop().run_until_complete(app.serve(port, models, settings, page_pass))
