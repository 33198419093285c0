"""The docs refer only to files, headings and flags that exist, and document every flag."""

import re
from pathlib import Path

import pytest

from framelane.cli import CLIENT_COMMANDS, SERVER_COMMANDS
from scripts.command_line_reference import PAGE_PATH, generate_page
from tests.support.clients import run_cli

ROOT = Path(__file__).parents[3]
PAGES = [str(path.relative_to(ROOT)) for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))]
FLAG = re.compile(r"(?<![\w-])--([a-z][a-z-]*)")


def read_prose(path):
    """Return the page without its code blocks."""
    return re.sub(r"(?ms)^```.*?^```", "", path.read_text(encoding="utf-8"))


def get_anchors(path):
    """Return the anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)", read_prose(path))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_valid_link(page_path, link):
    relative_path, _, anchor = link.partition("#")
    target = page_path.parent / relative_path if relative_path else page_path
    return target.exists() and (not anchor or anchor in get_anchors(target))


def read_section(path, heading):
    return read_prose(path).split(f"\n## {heading}\n")[1].split("\n## ")[0]


@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_link_has_a_target(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(ROOT / page))
    assert [link for link in links if not is_valid_link(ROOT / page, link)] == []


def test_the_readme_links_to_every_page():
    linked_pages = set(re.findall(r"\]\(([^)#\s]+)", read_prose(ROOT / "README.md")))
    assert set(PAGES) - linked_pages == {"README.md"}


def test_the_command_line_reference_is_current():
    actual = PAGE_PATH.read_text(encoding="utf-8")
    assert actual == generate_page(), "run `python -m scripts.command_line_reference`"


@pytest.mark.parametrize("command", SERVER_COMMANDS | CLIENT_COMMANDS)
def test_the_command_line_reference_has_exactly_the_commands_flags(command):
    usage = run_cli(command, "--help").stdout.partition("\n\n")[0]
    first_cells = re.findall(r"(?m)^\| `--[^|]+", read_section(PAGE_PATH, f"framelane {command}"))
    assert set(FLAG.findall("".join(first_cells))) == set(FLAG.findall(usage))


def test_the_names_in_the_path_of_a_jpeg_exist():
    section = read_section(ROOT / "docs/architecture.md", "The path of one JPEG")
    steps = re.findall(r"(?m)^\| \d+ \| \[[^]]+\]\(([^)]+)\) \| ([^|]+)\|", section)
    assert len(steps) == 12
    for link, entry_points in steps:
        source = (ROOT / "docs" / link).read_text(encoding="utf-8")
        defined_names = set(re.findall(r"(?:class|def) (\w+)", source))
        assert set(re.findall(r"\w+", entry_points)) <= defined_names, link
