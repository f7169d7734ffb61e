"""docs/protocol.md against the code."""

import ast
import re
from enum import EnumType

from pipeline.batch import Batch
from pipeline.cluster import protocol
from pipeline.comm.schema import read
from pipeline.comm.wire import PROTOCOL_VERSION
from tests.cluster.messages import KINDS
from tests.processes import ROOT

PAGE = (ROOT / "docs" / "protocol.md").read_text()


def tags_in_the_code():
    for kind in vars(protocol).values():
        if isinstance(kind, EnumType) and kind.__name__.endswith("Tag"):
            for tag in kind:
                yield f"`{tag.name}` ({ord(tag):#x})" if len(tag) == 1 else f"`{tag}`"


def test_the_page_lists_every_message_and_no_other():
    tables = re.findall(r"^\| Tag \|.*\| Meaning \|\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
    cells = [row.split(" | ")[0][2:] for table in tables for row in table.splitlines()]
    listed = [tag for cell in cells for tag in cell.split(", ")]
    assert sorted(listed) == sorted(tags_in_the_code())


def test_the_page_has_the_version_and_a_batch_with_every_field():
    assert PAGE.startswith(f"# The wire protocol, version {PROTOCOL_VERSION}\n")
    example = re.search(r"## Batches.*?```python(.*?)```", PAGE, re.DOTALL)[1]
    meta = ast.literal_eval(example.strip())
    assert set(meta) == {*Batch._fields, "epoch"}
    read(meta, protocol.BatchHeader)


def test_the_page_names_every_field_of_every_message():
    fields = {name for kind in KINDS for name in getattr(kind, "__struct_fields__", ())}
    assert fields - set(re.findall(r"`(\w+)`", PAGE)) == set()
