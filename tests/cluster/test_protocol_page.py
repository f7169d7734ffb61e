"""docs/protocol.md against the code."""

import ast
import re

from pipeline.batch import Batch
from pipeline.comm.wire import PROTOCOL_VERSION
from tests.processes import ROOT

PAGE = (ROOT / "docs" / "protocol.md").read_text()


def tags_in_the_code():
    for path in (ROOT / "pipeline" / "cluster").rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and node.name.endswith("Tag"):
                for line in node.body:
                    if isinstance(line, ast.Assign):
                        name, tag = line.targets[0].id, line.value.value
                        yield f"`{name}` ({ord(tag):#x})" if len(tag) == 1 else f"`{tag}`"


def test_the_page_lists_every_message_and_no_other():
    tables = re.findall(r"^\| Tag \| From, to.*\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
    listed = [row.split(" | ")[0][2:] for table in tables for row in table.splitlines()]
    assert sorted(listed) == sorted(tags_in_the_code())


def test_the_page_has_the_version_and_a_batch_with_every_field():
    assert PAGE.startswith(f"# The wire protocol, version {PROTOCOL_VERSION}\n")
    example = re.search(r"## Batches.*?```python(.*?)```", PAGE, re.DOTALL)[1]
    assert set(ast.literal_eval(example.strip())) == {*Batch._fields, "epoch", "width", "parts"}
