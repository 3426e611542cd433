"""Telling runs apart in headless Chromium: sweeps, settings, addresses and charts."""

import csv
import math
import re
from pathlib import Path
from xml.etree import ElementTree

from playwright.sync_api import expect

from hpcdl.api.reports import write_report
from hpcdl.dashboard import page as pages
from hpcdl.dashboard.views import run_id
from hpcdl.runs.catalog import find_run
from tests.dashboard.browsing import LOSS, column, lines, open_report, serving, tooltip, wait_until
from tests.dashboard.samples import add, add_steps, make_run, make_sweep


def test_a_sweep_is_a_sortable_table_and_its_report_opens_on_the_best(page, monkeypatch):
    rates = ["0.1", "1e-3", "0.02", "1e-4"]
    points = [{"lr": lr, "width": width} for lr in rates for width in ("8", "16", "32", "128")]
    runs = make_sweep("search", points, {1: "failed"}, metric="val_loss")
    for place, run in enumerate(runs[1:], 1):
        add(run, 1, loss=place)
        add(run, 1, "eval", loss=math.nan if place == 1 else 20 - place)
    monkeypatch.setattr(pages, "WHOLE_RUNS_OF_A_SWEEP", 6)
    open_report(page, "runs/search")

    scores = [f"{value:#.4g}" for value in range(5, 19)]
    wait_until(page, lambda: column(page, "eval/loss") == [*scores, "NaN", ""])
    assert (column(page, "lr")[0], column(page, "width")[0]) == ("1e-4", "128")
    expect(page.locator("#focused")).to_have_text("#16 lr=1e-4 width=128")
    expect(page.locator("#charts h2").first).to_have_text("eval: loss")
    wait_until(
        page, lambda: [name[:3] for name in lines(page)] == ["#16", "#15", "#14", "#13", "#12"]
    )
    cut = "cells => cells.filter(cell => cell.scrollWidth > cell.clientWidth).length"
    assert page.locator("#summary td").evaluate_all(cut) == 0

    header = page.locator("#summary th").get_by_role
    header("button", name="lr").click()
    wait_until(page, lambda: column(page, "lr")[::4] == ["1e-4", "1e-3", "0.02", "0.1"])
    header("button", name="width").click()
    header("button", name="width").click()
    wait_until(page, lambda: column(page, "width")[::4] == ["128", "32", "16", "8"])
    header("button", name="eval/loss").click()
    header("button", name="eval/loss").click()
    wait_until(page, lambda: column(page, "eval/loss") == [*scores[::-1], "NaN", ""])

    label = "state => getComputedStyle(Object.assign(document.querySelector('#summary .state'), "
    label += "{className: `state ${state}`})).color"
    states = ("pruned", "failed", "completed", "unknown")
    assert len({page.evaluate(label, state) for state in states}) == 4


def test_any_runs_sort_by_their_metric_and_namesakes_show_their_folders(page):
    folders = [f"try{number}" for number in range(14)]
    for number, folder in enumerate(folders):
        add(make_run(folder, name="lenet"), 1, "test", accuracy=number / 20)
    open_report(page, *folders)
    best_first = [f"lenet ({folder})" for folder in folders[::-1]]
    wait_until(page, lambda: column(page, "Run") == best_first[:12])
    page.select_option("#order", "best")
    expect(page.locator("#runs .folder")).to_have_text(folders[::-1])


def test_settings_differ_whenever_the_runs_do(page):
    for name in "ab":
        make_run(name, training={"solver": {}, "weights": [f"/models/{name}.safetensors"]})
    for name, rate in (("c", "0.1"), ("d", "1e-3")):
        command = ["python", "train.py", "--tag", "x" * 5000 + name, "--lr", rate, "--api-key", "7"]
        make_run(name, training=None, command=command)
    open_report(page, *"abcd")
    differences = page.locator("#settings .differs td")
    page.goto(f"{page.url.partition('#')[0]}#{ids('a', 'b')}")
    expect(differences).to_have_text(["weights", "/models/a.safetensors", "/models/b.safetensors"])
    page.goto(f"{page.url.partition('#')[0]}#{ids('c', 'd')}")
    hidden = re.compile("hidden #")
    expect(differences).to_have_text(["--tag", hidden, hidden, "--lr", "0.1", "1e-3"])
    expect(page.locator("#settings tr", has_text="--api-key")).to_contain_text(hidden)
    assert "x" * 50 not in page.locator("#start").text_content()


def ids(*folders):
    return ",".join(run_id(find_run(folder)) for folder in folders)


def test_a_nan_is_marked_in_a_long_curve_and_tooltips_give_what_was_logged(page):
    long = make_run("long")
    add_steps(long, range(1, 2501))
    add(long, 2501, loss=math.nan)
    add_steps(long, range(2502, 5001))
    add_steps(make_run("spike"), range(1, 101), lambda step: 10 if step == 50 else 1)
    open_report(page, "long", "spike")
    expect(page.locator("#charts small").first).to_contain_text("1 NaN")
    expect(page.locator(f"{LOSS} .point")).to_have_count(1)
    wait_until(page, lambda: "NaN or infinite at 2501" in tooltip(page, 2501))
    page.locator("#runs button", has_text="spike").click()
    wait_until(page, lambda: "10 at 50 (smoothed 4.6)" in tooltip(page, 50))


def test_no_record_is_lost_or_doubled_and_a_rewritten_file_starts_afresh(page):
    run = make_run("own", state="running")

    def drawn(key="train/loss"):
        script = "plot => plot.data ? [plot.data.at(-1).x, plot.data.at(-1).y] : []"
        return page.locator(f'.plot[data-key="{key}"]').evaluate(script)

    def log(attempt, steps, loss):
        for step in steps:
            add(run, step, attempt=attempt, loss=loss)
            add(run, step, attempt=attempt, lr=0.5)

    log(1, [1, 2, 3], 9)
    log(1, [1, 2], 8)  # a second epoch
    with serving("dashboard", "--port", "0") as url:
        page.goto(url)
        wait_until(page, lambda: drawn() == [[1, 2, 3, 4, 5], [9, 9, 9, 8, 8]])
        log(2, [2, 3], 7)  # from a checkpoint
        wait_until(page, lambda: drawn() == [[1, 2, 3, 4, 5, 6], [9, 9, 9, 8, 7, 7]])
        wait_until(page, lambda: drawn("train/lr")[0] == [1, 2, 3, 4, 5, 6])
        expect(page.locator("#facts")).to_contain_text("loss 7, lr 0.5")
        write_report(["own"], Path("all.csv"))
        assert len(list(csv.DictReader(Path("all.csv").read_text().splitlines()))) == 12

        afresh = run.metrics_file.read_text().replace("9", "1").replace("8", "1").replace("7", "1")
        with run.metrics_file.open("r+") as file:  # the same inode, and the same size
            file.write(afresh)
        wait_until(page, lambda: drawn()[1] == [1] * 6)


def test_a_pasted_address_is_followed_and_an_unknown_run_is_named(page):
    for name, steps in (("a", 3), ("b", 5)):
        add_steps(make_run(name), range(1, steps + 1))
    with serving("dashboard", "--port", "0") as url:
        page.goto(f"{url}#{ids('a')}")
        wait_until(page, lambda: lines(page) == {"a": 3})
        page.goto(f"{url}#{ids('b')}")
        wait_until(page, lambda: lines(page) == {"b": 5})
        page.goto(f"{url}#{'0' * 16}")
        for _ in range(2):
            expect(page.locator("#notice")).to_contain_text("1 unknown run")
            expect(page.locator("#views")).to_be_hidden()
            page.reload()


def test_hidden_charts_are_counted_and_a_saved_chart_has_its_title_and_legend(page):
    for name in ("first", "second"):
        add(make_run(name), 1, loss=1, **{f"m{number}": 1 for number in range(8)})
    open_report(page, "first", "second")
    expect(page.locator("#chart-count")).to_have_text("(6 of 9 shown)")
    page.get_by_role("button", name="Show 3 more charts").click()
    expect(page.locator("#charts .plot")).to_have_count(9)
    page.locator(LOSS).hover()
    with page.expect_download() as saving:
        page.locator(f"{LOSS} .modebar-btn").first.click()
    texts = set(ElementTree.parse(saving.value.path()).getroot().itertext())
    assert texts >= {"Training loss", "first", "second", "iteration"}
