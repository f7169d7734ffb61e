"""What pipeline-run --serve does as rank 0."""

import argparse
import asyncio
import contextlib
from typing import Any

from pipeline import SamplingParams
from pipeline.params.serve import PresetParams, ServeParams
from pipeline.server.connections import open_port

from .flags import given
from .program import Stopped


def run_server(flags: argparse.Namespace, options: dict[str, Any]) -> None:
    """Serve until a signal comes. `options` are those that the user gave the ring."""
    settings = ServeParams.with_environment(**given(flags, ServeParams))
    presets = PresetParams.of(**given(flags, PresetParams))
    with contextlib.suppress(Stopped), open_port(settings) as port:
        # Imported late, so that a bad address need not wait for FastAPI.
        from pipeline.server.app import serve
        from pipeline.server.models import Models

        models = Models(options, presets, given(flags, SamplingParams))
        # Not asyncio.run, which at its end would wait for a thread that is deep in a download.
        asyncio.new_event_loop().run_until_complete(serve(port, models, settings))
