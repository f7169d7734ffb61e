"""The manual's links and its flag reference."""

import re
import runpy

from tests.processes import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
FOLDERS = ("pipeline", "cli", "tests", "scripts", "examples", ".ci", ".github")
TEXT_SUFFIXES = {"", ".py", ".pyi", ".c", ".h", ".js", ".html", ".service", ".yml", ".cfg", ".toml"}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def exists(path, anchor):
    return path.exists() and (not anchor or anchor in anchors(path))


def test_every_link_in_the_manual_leads_somewhere():
    links = [
        (page, target, anchor)
        for page in PAGES
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    ]
    assert links
    assert [
        f"{page.name}: {target}#{anchor}"
        for page, target, anchor in links
        if not exists(page.parent / target if target else page, anchor)
    ] == []


def test_every_page_that_the_repository_names_exists():
    files = [*ROOT.iterdir(), *(path for name in FOLDERS for path in (ROOT / name).rglob("*"))]
    files = [*PAGES, *(path for path in files if path.is_file() and path.suffix in TEXT_SUFFIXES)]
    mentions = [
        (path, page, anchor)
        for path in files
        for page, anchor in re.findall(
            r"\b(docs/[\w-]+\.md)#?([\w-]*)", path.read_text("utf-8", "replace")
        )
    ]
    assert mentions
    assert [
        f"{path.relative_to(ROOT)}: {page}#{anchor}"
        for path, page, anchor in mentions
        if not exists(ROOT / page, anchor)
    ] == []


def test_the_flag_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts" / "flag_reference.py"))
    page = script["PAGE"].read_text("utf-8")
    assert page == script["updated"](page), "run python scripts/flag_reference.py"
