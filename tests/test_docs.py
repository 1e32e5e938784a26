"""The manual says what the code does."""

import ast
import re
from collections import defaultdict

from dropgate.config.site import NEVER_WAIVED
from tests.support.command import ROOT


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
    rows = re.findall(r"^\| `([a-z0-9-]+)` \| ([a-z, ]+) \|", (ROOT / "docs/checks.md").read_text(), re.MULTILINE)
    assert {code: set(severities.split(", ")) for code, severities in rows} == codes_in_source()
    assert set(NEVER_WAIVED) <= codes_in_source().keys()


def test_links_between_pages_lead_somewhere():
    links = [
        (page, link)
        for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    ]
    assert links
    assert not [link for page, link in links if not (page.parent / link).exists()]
