"""What a trial's process does first: the patches that its scenario asks for, and then its main."""

import os
import resource
import sys
from importlib import import_module

from pipeline.cluster.plan import Planner
from pipeline.comm.handshake import Gate
from pipeline.placement import place_layers
from tests.faults import journal, tap
from tests.faults.scenario import LAYERS
from tests.patches import patch


def run(module, settings):
    try:
        _prepare(**settings)
        import_module(module).main()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _prepare(tapped=None, is_head=False, encrypts=False, open_files=None, spreads=False):
    if tapped:
        tap.install(*tapped)
    if is_head:
        journal.record_log()
    if encrypts:  # as a port does that other machines can reach
        prepare = Gate.prepare
        patch(Gate, "prepare", lambda gate, address, forwarded: prepare(gate, address, True))
    if spreads:  # the planner would rightly leave out discovered workers, for so small a model
        patch(Planner, "_fixed_layers", lambda planner, members: place_layers(LAYERS, len(members)))
    if open_files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))
