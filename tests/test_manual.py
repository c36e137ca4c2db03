"""The README and docs/ against the files, commands and flags that they name."""

import re
import shlex
from pathlib import Path

import click
import pytest

from paceline_cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*[a-z](?![\w*-])")


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def paceline_examples():
    for page in PAGES:
        script = "".join(code for language, code in FENCED.findall(page.read_text()) if language == "sh")
        for line in script.replace("\\\n", "").splitlines():
            if found := re.search(r"(?:^|/|=\S+ )paceline ([a-z].*)|-m paceline_cli (.*)", line):
                yield shlex.split(found[1] or found[2], comments=True)


def spellings(command):
    options = (each for each in command.params if isinstance(each, click.Option))
    return [{*option.opts, *option.secondary_opts} for option in options]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("words", list(paceline_examples()), ids=" ".join)
def test_an_examples_flags_parse(words):
    name, *arguments = words
    context = main.commands[name].make_context(name, arguments)
    assert not context.args


def test_the_reference_names_every_flag_and_no_others():
    named = set(FLAG.findall(prose(ROOT / "docs/cli.md") + prose(ROOT / "docs/flags.md")))
    options = [names for command in main.commands.values() for names in spellings(command)]
    assert named - {"--help"} - set().union(*options) == {"--a-b"}  # the example of a spelling

    # `up` has each model flag again as --draft-*.
    plain = [{flag.replace("-draft-", "-", 1) for flag in names} | names for names in options]
    assert [names for names in plain if not names & named] == []
