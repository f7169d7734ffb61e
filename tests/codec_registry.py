"""Keeps the codecs that a test registers away from every other test."""

import contextlib

import pytest

from pipeline.comm.codecs import datatypes
from tests.processes import ROOT

EXAMPLES = [ROOT / "examples" / "int8_codec.py", ROOT / "examples" / "delta_codec.py"]


@contextlib.contextmanager
def own_registry():
    with pytest.MonkeyPatch.context() as patch:
        for name, empty in ("registered", {}), ("broken", {}), ("loaded_files", []):
            patch.setattr(datatypes, name, empty)
        patch.setattr(datatypes, "_discovered", False)
        yield


def install_package(folder, entry_points, **modules):
    """What pip would leave in site-packages. Returns the folder, for the path."""
    info = folder / "their_codecs-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: their-codecs\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("\n".join(["[pipeline_run.codecs]", *entry_points]))
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(source)
    return folder
