"""The manual: its links lead somewhere, it names every setting, and its guides open with a command."""

import re

import pytest
from support import ROOT

from distgpt.options import flag, options_of
from distgpt.settings import Settings

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCES = ("README", "CHANGELOG", "options", "checkpoint-format", "benchmarks", "inicio-rapido")


def text_of(page):
    return page.read_text(encoding="utf-8")


def anchors(page):
    prose = re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@pytest.mark.parametrize("page", [p for p in PAGES if p.stem not in REFERENCES], ids=lambda page: page.stem)
def test_a_guide_opens_with_a_command_and_the_readme_lists_it(page):
    assert text_of(page).splitlines()[2].startswith("```")
    assert f"(docs/{page.name})" in text_of(ROOT / "README.md")


def test_every_setting_is_in_the_manual():
    manual = " ".join(text_of(page) for page in PAGES[2:])
    assert [name for name in options_of(Settings) if not re.search(rf"{flag(name)}\b", manual)] == []
