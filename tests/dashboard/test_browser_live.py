"""The page in headless Chromium, while runs and the server change under it."""

import re
import signal
from urllib.parse import urlsplit

from playwright.sync_api import expect

from tests.dashboard.browsing import column, lines, open_report, server, serving, wait_until
from tests.dashboard.samples import add, add_steps, add_usage, end_run, make_run, make_sweep


def test_focus_and_a_click_outlast_a_refresh(page):
    run = make_run("live", state="running")
    add(run, 1, loss=1)
    add(make_run("other"), 1, loss=1)
    with serving("dashboard", "other", "live", "--port", "0") as url:
        page.goto(url)
        button = page.locator("#runs button", has_text="live")
        button.focus()
        add(run, 2, loss=0.5)
        expect(button).to_contain_text("0.5000")
        expect(button).to_be_focused()

        button.hover()
        page.mouse.down()
        add(run, 3, loss=0.25)
        end_run(run)
        expect(button).to_contain_text("0.2500")
        expect(button).to_contain_text("completed")
        page.mouse.up()
        wait_until(page, lambda: lines(page) == {"live": 3})


def test_a_live_sweep_keeps_its_best_first_and_the_focus_where_it_was(page):
    runs = make_sweep("s", [{"lr": "1"}, {"lr": "2"}], {0: "running", 1: "running"})
    for loss, run in enumerate(runs, 1):
        add(run, 1, loss=loss)
    with serving("dashboard", "--port", "0") as url:
        page.goto(url)
        wait_until(page, lambda: column(page, "lr") == ["1", "2"])
        button = page.locator("#summary button", has_text="#02")
        button.focus()
        add(runs[1], 2, loss=0.5)
        wait_until(page, lambda: column(page, "lr") == ["2", "1"])
        expect(button).to_be_focused()


def test_a_hung_or_restarted_server_is_never_shown_as_live(page):
    add_steps(make_run("a"), range(1, 100))
    page.set_viewport_size({"width": 700, "height": 500})
    page.clock.install()
    connection, notice = page.locator("#connection"), page.locator("#notice")
    with server("dashboard", "--port", "0") as (process, url):
        page.goto(url)
        expect(connection).to_have_text("live")
        expect(page.locator("#log")).to_be_visible()
        page.locator("#compared").scroll_into_view_if_needed()
        assert page.evaluate("scrollY") > 500
        process.send_signal(signal.SIGSTOP)

        def has_noticed():
            page.clock.fast_forward(15_000)
            return "does not answer" in notice.text_content()

        wait_until(page, has_noticed)
        expect(connection).to_contain_text(re.compile(r"data is \d+ (s|min) old"))
        for place in (connection, notice):
            expect(place).to_be_in_viewport(ratio=1)
        process.send_signal(signal.SIGCONT)
        expect(connection).to_have_text("live")
        expect(notice).to_be_hidden()
    with serving("dashboard", "--port", str(urlsplit(url).port)):
        expect(notice).to_contain_text("was restarted")
        expect(connection).to_contain_text("old")


def test_the_failed_ranks_log_comes_first_and_any_other_can_be_chosen(page):
    run = make_run("eight", state="running")
    run.job_log.write_text("[5] Traceback\n" + "[7] chatter\n" * 9000)
    for rank in range(8):
        run.rank_log(rank).write_text("Traceback: no file" if rank == 5 else f"I am {rank}")
    end_run(run, "failed", rank=5)

    def check():
        expect(page.locator("#log")).to_have_text("Traceback: no file")
        expect(page.locator("#rank option").first).to_have_text("rank 5, which failed")
        page.select_option("#rank", "7")
        expect(page.locator("#log")).to_have_text("I am 7")
        page.select_option("#rank", "all")
        expect(page.locator("#log")).to_contain_text("chatter")

    with serving("dashboard", "--port", "0") as url:
        page.goto(url)
        check()
    open_report(page, "eight")
    check()


def test_usage_is_drawn_live_and_in_a_report(page):
    def drawn(quantity):
        script = "p => (p.data ?? []).filter(t => t.name).map(t => [t.name, t.y.at(-1)])"
        return dict(page.locator(f'.plot[data-key="usage {quantity}"]').evaluate(script))

    run, other = make_run("job", state="running"), make_run("other")
    add_usage(other, 2, cores=7)
    with serving("dashboard", "job", "--port", "0") as url:
        page.goto(url)
        expect(page.locator("#reading")).to_have_text("No metrics yet.")
        expect(page.locator("#usage")).to_be_hidden()
        for moment in (102, 104):
            gpus = [{"index": 0, "busy": 90, "watts": None}, {"index": 1, "busy": 0}]
            add_usage(run, moment, cores=moment - 100, memory_mib=512, gpus=gpus)
            add_usage(run, moment, node="node2", cores=1)
            wait_until(page, lambda top=moment - 100: drawn("cores") == {"node1": top, "node2": 1})
        titles = ["Cores busy", "Memory, GiB", "GPU use, %"]
        expect(page.locator("#usage-charts h2")).to_have_text(titles)
        assert drawn("gpu_busy") == {"GPU 0": 90, "GPU 1": 0}
    open_report(page, "job", "other")
    wait_until(page, lambda: drawn("cores") == {"job": 4, "other": 7})
    expect(page.locator("#usage-charts small").first).to_have_text("the busiest node")
    assert drawn("gpu_busy") == {"job": 45}
