"""pipeline-ctl cache: the weights that heads have sent to this machine."""

import argparse
import json
import os
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING

from pipeline.errors import InputError
from pipeline.options import shown_size
from pipeline.params.memory import MemoryOptions

from .bench_output import print_rich
from .flags import Commands, new_command

if TYPE_CHECKING:
    from pipeline.cluster.weights.prune import CacheContents

_EXAMPLES = """examples:
  pipeline-ctl cache                             what is cached
  pipeline-ctl cache prune                       remove all that no worker is using
  pipeline-ctl cache prune --cache-limit 20GiB   only the least recently used, down to that size
  pipeline-ctl cache prune smol135-q8_0          only that model
"""


def add_command(commands: Commands) -> None:
    about = "list or prune the weights that heads have sent to this machine"
    parser = new_command(commands, "cache", _cache, about, _EXAMPLES)
    add = parser.add_argument
    add("action", nargs="?", choices=("list", "prune"), default="list", help="(default: list)")
    add("models", nargs="*", metavar="MODEL", help="prune only these: names, or starts of hashes")
    add("--cache-dir", metavar="DIR", help="as the workers were given it")
    add("--cache-limit", metavar="SIZE", help="stop pruning at this size")
    add("--json", action="store_true", help="print one JSON object instead of a table")


def _cache(flags: argparse.Namespace) -> None:
    options = MemoryOptions(cache_dir=flags.cache_dir, cache_limit=flags.cache_limit)
    pruning = flags.action == "prune"
    if not pruning and (flags.models or options.cache_limit):
        raise InputError("a model and --cache-limit go with `pipeline-ctl cache prune`")
    if options.cache_dir and os.path.isfile(options.cache_dir):
        raise InputError(f"--cache-dir: {options.cache_dir} is a file, not a folder")

    # Imported late, so that --help and a bad flag need not wait for numpy.
    from pipeline.cluster.weights.prune import list_cache, prune_cache

    if pruning:
        contents = prune_cache(options.cache_dir, options.cache_limit, flags.models)
    else:
        contents = list_cache(options.cache_dir)
    if flags.json:
        print(json.dumps(asdict(contents)))
        return
    if pruning:
        spared = f" Workers are using {shown_size(contents.spared_bytes)}, which stays."
        print(f"Freed {shown_size(contents.freed_bytes)}.{spared if contents.spared_bytes else ''}")
    if contents.models:
        _print_table(contents)
    print(f"{shown_size(contents.bytes) if contents.models else 'No weights'} in {contents.folder}")


def _print_table(contents: "CacheContents") -> None:
    from rich.table import Table
    from rich.text import Text

    table = Table("model", "hash", box=None, pad_edge=False)
    for heading in "entries", "size", "unfinished", "in use", "last used":
        table.add_column(heading, justify="right")
    for model in contents.models:
        sizes = model.bytes, model.unfinished_bytes, model.in_use_bytes
        table.add_row(
            Text(model.name or "(unknown)"),
            model.model_hash[:12],
            str(model.entries),
            *(shown_size(size) if size else "-" for size in sizes),
            datetime.fromtimestamp(model.last_used).astimezone().strftime("%Y-%m-%d %H:%M"),
        )
    print_rich(table)
