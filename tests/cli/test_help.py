"""The help, the manual and shell completion keep up with the commands."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from typer.main import get_command
from typer.testing import CliRunner

from hpcdl.cli.app import build_app
from tests.support import ROOT

APP = build_app()
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("labs/*.md"))]


def walk(command, name):
    yield name, command
    for word, child in getattr(command, "commands", {}).items():
        yield from walk(child, f"{name} {word}")


COMMANDS = dict(walk(get_command(APP), "hpcdl"))
LEAVES = {name: command for name, command in COMMANDS.items() if not hasattr(command, "commands")}


def flags_of(command):
    return {flag for parameter in command.params for flag in parameter.opts}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_that_uses_real_flags(name):
    result = CliRunner().invoke(APP, [*name.split()[1:], "--help"])
    assert result.exit_code == 0
    example = result.output.partition("Example:")[2].partition("\n\n")[0]
    assert f"{name} " in example.replace("\n", " ") + " "
    for line in example.replace("\\\n", " ").strip().splitlines():
        used = next(leaf for leaf in LEAVES if f"{line.strip()} ".startswith(f"{leaf} "))
        words = shlex.split(line.partition(" -- ")[0])
        assert {word for word in words if word.startswith("-")} <= flags_of(LEAVES[used])


@pytest.mark.parametrize("name", LEAVES)
def test_the_reference_has_a_row_with_real_flags_for_each_command(name):
    reference = (ROOT / "docs" / "commands.md").read_text()
    [row] = re.findall(rf"^\| `{name}[ `].*", reference, re.MULTILINE)
    assert set(re.findall(r"--[a-z][a-z-]*", row)) <= flags_of(LEAVES[name])


def links_in(page):
    for block in MarkdownIt().enable("table").parse(page.read_text()):
        for token in block.children or []:
            if target := token.attrs.get("href") or token.attrs.get("src"):
                yield urlsplit(target)


def anchors_in(page):
    tokens = MarkdownIt().parse(page.read_text())
    titles = (tokens[at + 1].content for at, one in enumerate(tokens) if one.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    for link in (link for link in links_in(page) if not link.scheme):
        target = page.parent / unquote(link.path) if link.path else page
        assert target.exists(), link.geturl()
        if link.fragment and target.suffix == ".md":
            assert link.fragment in anchors_in(target), link.geturl()


COMPLETE = """
eval "$(hpcdl --show-completion)"
function=$(complete -p hpcdl | sed -E 's/.*-F ([^ ]+).*/\\1/')
for line; do
    read -ra COMP_WORDS <<<"$line"
    COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
    "$function" hpcdl
    echo "${COMPREPLY[*]}"
done
"""


def test_bash_completes_commands_and_flags(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    expected = {"hpcdl sub": "submit", "hpcdl data pa": "pack", "hpcdl submit --dry": "--dry-run"}
    done = subprocess.run(
        ["bash", "-c", COMPLETE, "bash", *expected], capture_output=True, text=True, check=True
    )
    assert done.stdout.splitlines() == list(expected.values()), done.stderr
