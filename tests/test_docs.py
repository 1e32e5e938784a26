"""The manual says what the code does."""

import ast
import re
from collections import defaultdict

import pytest
from typer.main import get_command

from dropgate.cli import app
from dropgate.config.site import NEVER_WAIVED
from tests.support.command import ROOT

README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def codes_in_source():
    found = defaultdict(set)
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            is_finding = isinstance(node, ast.Call) and getattr(node.func, "id", "") in (
                "block",
                "hold",
                "warn",
                "note",
            )
            if is_finding and isinstance(node.args[0], ast.Constant):
                found[node.args[0].value].add(node.func.id)
    return found


def test_the_table_of_codes_is_true():
    table = (ROOT / "docs/reference/findings.md").read_text()
    rows = re.findall(r"^\| `([a-z0-9-]+)` \| ([a-z, ]+) \|", table, re.MULTILINE)
    assert {code: set(severities.split(", ")) for code, severities in rows} == codes_in_source()
    assert set(NEVER_WAIVED) <= codes_in_source().keys()


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The ids that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each local link's file and anchor."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links(README)}
    assert set(PAGES) - linked == {README}


def test_the_reference_has_every_command_and_option():
    page = (ROOT / "docs/reference/commands.md").read_text()
    commands = get_command(app).commands
    options = {
        option
        for command in commands.values()
        for parameter in command.params
        for option in parameter.opts
        if option.startswith("-")
    }
    assert not [name for name in commands if not re.search(rf"`(dropgate )?{name}\b", page)]
    assert not [option for option in options if not re.search(rf"[` ]{option}[` =]", page)]
