import itertools
import json
import shutil
import threading
from types import SimpleNamespace

import pytest

from hpcdl.dashboard.board import QUIET_POLL_SECONDS, Board
from hpcdl.monitor import status
from hpcdl.runs import catalog, directory, leases
from hpcdl.schedulers.base import QueueEntry
from tests.dashboard.samples import add, add_steps, copies, end_run, make_run


@pytest.fixture
def clock():
    return SimpleNamespace(now=0.0)


@pytest.fixture
def board(clock):
    return Board(catalog.known_runs, lambda: clock.now)


@pytest.fixture
def scheduler(monkeypatch):
    """Counts the queries, and says that every job waits."""

    def query(job_ids):
        counter.queries.append(set(job_ids))
        counter.meanwhile()
        return dict.fromkeys(job_ids, QueueEntry("pending", "PD", "Priority"))

    counter = SimpleNamespace(queries=[], query=query, meanwhile=lambda: None)
    monkeypatch.setattr(status, "scheduler_named", lambda name: counter)
    return counter


def test_of_a_thousand_runs_only_the_live_one_is_read_and_sent_again(board, clock, monkeypatch):
    done, live = make_run("done"), make_run("live", state="running")
    add_steps(done, range(1, 11))
    copies(done, 998)
    first = board.rows()
    assert first["count"] == len(first["rows"]) == 1000
    assert len(json.dumps(first)) < 400_000

    read, read_json = set(), directory.read_json
    monkeypatch.setattr(directory, "read_json", lambda p: read.add(p.parent) or read_json(p))
    add(live, 50, loss=0.5)
    clock.now += 1
    later = board.rows(first["revision"])
    assert [(row["name"], row["steps"]) for row in later["rows"]] == [("live", "50/100 (50%)")]
    assert read == {live.path}


def test_runs_appear_end_resume_and_go(board, clock):
    def states():
        clock.now += 1
        return {row["name"]: row["state"] for row in board.rows()["rows"]}

    assert states() == {}
    run, damaged = make_run("a", state="running"), make_run("b", state="pending")
    damaged.record_file.write_text("{")
    assert states() == {"a": "running", "b": "unknown"}
    assert all(board.view(row["id"]).details()["why"] for row in board.rows()["rows"])
    end_run(run, "failed")
    shutil.rmtree(damaged.path)
    assert states() == {"a": "failed"}
    leases.take_lease(run)
    assert states() == {"a": "running"}


def test_the_scheduler_is_asked_once_for_all_and_no_sooner_than_the_site_allows(
    board, clock, scheduler
):
    site = {"scheduler": "slurm", "poll_seconds": 10}
    first, _ = (make_run(job_id, state="pending", site=site) for job_id in "12")

    def queries_by(seconds):
        while clock.now < seconds:
            clock.now += 1
            board.rows()
        return len(scheduler.queries)

    assert queries_by(QUIET_POLL_SECONDS) == 1
    assert queries_by(QUIET_POLL_SECONDS + 1) == 2
    leases.take_lease(first)  # a sign of change brings the next query forward
    assert queries_by(QUIET_POLL_SECONDS + 10) == 2
    assert queries_by(QUIET_POLL_SECONDS + 11) == 3
    assert scheduler.queries == [{"1", "2"}] * 3
    whys = [board.view(row["id"]).details()["why"] for row in board.rows()["rows"]]
    assert sorted(why.split(".")[0] for why in whys) == [
        "The job is running",  # its lease is live, whatever the scheduler says
        "The job waits in the queue: PD Priority",
    ]


def test_a_slow_scheduler_holds_up_one_request_only(scheduler):
    make_run("1", state="pending", site={"scheduler": "slurm"})
    board = Board(catalog.known_runs, itertools.count(step=1000).__next__)
    before, is_asked, may_answer = board.rows(), threading.Event(), threading.Event()
    scheduler.meanwhile = lambda: (is_asked.set(), may_answer.wait(60))
    slow = threading.Thread(target=board.rows)
    slow.start()
    assert is_asked.wait(60)
    assert board.rows() == before
    may_answer.set()
    slow.join()
    assert len(scheduler.queries) == 2
