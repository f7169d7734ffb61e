"""pipeline-ctl keygen: makes a cluster key."""

import argparse
import json
import sys

from .flags import Commands, new_command

_EXAMPLES = """examples:
  pipeline-ctl keygen cluster.key && scp -p cluster.key spare:
  pipeline-ctl keygen --check cluster.key
"""


def add_command(commands: Commands) -> None:
    keygen = new_command(
        commands,
        "keygen",
        _keygen,
        "make a key for --cluster-key",
        _EXAMPLES,
        more="Only you can read it. Its fingerprint is printed.",
    )
    add = keygen.add_argument
    add("file", metavar="FILE", help="where the key goes; a file that exists is never replaced")
    add("--check", action="store_true", help="make none: read FILE, and print its fingerprint")
    add("--json", action="store_true", help="print one JSON object")


def _keygen(flags: argparse.Namespace) -> None:
    from pipeline.comm.keys import create_key_file, read_key_file

    key = read_key_file(flags.file) if flags.check else create_key_file(flags.file)
    shown = {"file": flags.file, "fingerprint": key.fingerprint}
    print(json.dumps(shown) if flags.json else f"fingerprint {key.fingerprint}")
    if not (flags.check or flags.json):
        print(
            f"Wrote {flags.file}. Copy it to each machine, and give it to --cluster-key there.",
            file=sys.stderr,
        )
