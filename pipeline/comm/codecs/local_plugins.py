"""Giving --local workers the codecs that their head has, down the pipe that starts them.

A worker loads plugin files and entry points for itself. What a script or a notebook registered may
exist in no file, so that goes by cloudpickle. None of this ever touches a socket.
"""

import base64
import pickle
from typing import Any

from pipeline.errors import InputError

from . import plugins

_installed = False  # so this process is a worker


def export() -> dict[str, Any]:
    if _installed:  # a module that it imports for a codec would start workers without end
        raise InputError("a codec's module must not start a ring when it is imported")
    pickles, failures = {}, {}
    for name, plugin in list(plugins.registered.items()):
        if not plugin.file and not plugin.entry_point:
            import cloudpickle

            try:
                pickles[name] = base64.b64encode(cloudpickle.dumps(plugin)).decode()
            except Exception as error:
                failures[name] = _advice(error)
    return {"files": plugins.loaded_files, "pickles": pickles, "failures": failures}


def install(exported: dict[str, Any]) -> None:
    """A codec that could not make the trip matters only when it is named."""
    global _installed
    _installed = True
    plugins.load_plugins(exported["files"])
    failures = dict(exported["failures"])
    for name, text in exported["pickles"].items():
        try:
            plugins.registered[name] = pickle.loads(base64.b64decode(text))
        except Exception as error:
            failures[name] = _advice(error)
    plugins.discover()
    for name, reason in failures.items():
        plugins.registered.pop(name, None)  # a namesake is not what the head means
        plugins.broken[name] = reason


def _advice(error: Exception) -> str:
    return (
        f"it could not be copied from the head's process ({type(error).__name__}: {error}). "
        "Put it in a file of its own, and give that to --comm-plugin, or to Ring as comm_plugin"
    )
