"""Following a lab: its `sh` blocks are run, and each `text` block is what the one before prints."""

import re
import subprocess
import urllib.request
from dataclasses import dataclass

from markdown_it import MarkdownIt

TOLERANCE = 0.1  # of `~0.75`, as labs/README.md says


@dataclass
class Step:
    commands: str
    expected: list[str]


def steps_of(lab):
    steps = []
    for token in MarkdownIt().parse(lab.read_text()):
        if token.type == "fence" and token.info == "sh":
            steps.append(Step(token.content, []))
        elif token.type == "fence":
            assert token.info == "text", f"{lab.name}: a `{token.info}` block would go untested"
            steps[-1].expected += token.content.splitlines()
    return steps


def shows(expected, output):
    """Whether some line holds `expected`, where `...` is anything and `~N` a number near N."""
    pieces = re.split(r"( ?\.\.\. ?|~\d+\.\d+)", " ".join(expected.split()))
    numbers = [float(piece[1:]) for piece in pieces[1::2] if piece[0] == "~"]
    pattern = "".join(
        re.escape(piece) if index % 2 == 0 else r"(\d+(?:\.\d+)?)" if piece[0] == "~" else ".*"
        for index, piece in enumerate(pieces)
    )
    matches = (re.search(pattern + r"(?!(?<=\d)\d)", " ".join(line.split())) for line in output)
    return any(
        all(
            abs(float(seen) - number) <= TOLERANCE * number
            for seen, number in zip(match.groups(), numbers, strict=True)
        )
        for match in matches
        if match
    )


def follow(lab, where=()):
    """Returns all that was printed. `where` are words that run a command on another machine."""
    transcript, missing = "", []
    for step in steps_of(lab):
        serves = step.commands.startswith("hpcdl dashboard")
        output = _visit(step.commands) if serves else _run(step.commands, where)
        print(f"$ {step.commands}{output}")
        missing += [line for line in step.expected if not shows(line, output.splitlines())]
        transcript += output
    assert not missing, f"{lab.name} promises lines that were not printed: {missing}"
    return transcript


def _run(commands, where):
    done = subprocess.run(
        [*where, "bash", "-e", "-o", "pipefail", "-c", commands],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, f"exit {done.returncode} from\n{commands}{done.stdout}"
    return done.stdout


def _visit(command):
    """Open the address that the dashboard prints, then stop it."""
    start = ["bash", "-c", f"exec {command}"]
    with subprocess.Popen(start, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline()
            browser = urllib.request.build_opener(
                urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
            )
            with browser.open(address.strip(), timeout=120) as page:
                assert b"<html" in page.read()
        finally:
            server.kill()
    return address
