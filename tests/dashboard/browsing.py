"""Serving the page, and reading it. Nothing here is sure to be drawn yet: use `wait_until`."""

import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from hpcdl.api.reports import write_report
from tests.support import HPCDL

PATIENCE_MS = 120_000
LOSS = '.plot[data-key="train/loss"]'


@contextmanager
def server(*arguments):
    """The command's process, and the address that it prints."""
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*HPCDL, *arguments], stdin=subprocess.DEVNULL, **output) as process:
        try:
            yield process, next(line for line in process.stdout if "http://" in line).split()[-1]
        finally:
            process.send_signal(signal.SIGCONT)  # a test may have stopped it
            process.terminate()
            process.communicate()


def lines(page):
    """Each run's name and last iteration in the loss chart."""
    script = "plot => (plot.data ?? []).filter(t => t.name).map(t => [t.name, t.x.at(-1)])"
    return dict(page.locator(LOSS).evaluate(script))


def tooltip(page, iteration):
    """A redraw removes it, so a caller asks until it is there."""
    page.locator(LOSS).evaluate(
        "(plot, xval) => { Plotly.Fx.unhover(plot); Plotly.Fx.hover(plot, {xval}); }", iteration
    )
    return page.locator(f"{LOSS} .hoverlayer").text_content()


def wait_until(page, condition):
    for _ in range(PATIENCE_MS // 100):
        if found := condition():
            return found
        page.wait_for_timeout(100)
    pytest.fail("the page never got there")


@contextmanager
def serving(*arguments):
    with server(*arguments) as (_, url):
        yield url


def open_report(page, *runs):
    write_report(runs)
    page.goto(Path("report.html").resolve().as_uri())


def column(page, title):
    """Its cells in the table of runs."""
    script = """(table, title) => {
        const [header, ...rows] = table.querySelectorAll("tr");
        const at = [...header?.children ?? []].findIndex((cell) => cell.textContent === title);
        return rows.map((row) => row.children[at]?.textContent);
    }"""
    return page.locator("#summary").evaluate(script, title)
