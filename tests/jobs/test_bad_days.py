"""One trouble at a time: in the world of `world.py` where that is enough, else on a cluster."""

import os
import re
import shutil
import subprocess
import time
from pathlib import Path
from typing import get_args

import pytest

from hpcdl import HpcdlError, Request, api
from hpcdl.monitor.explanations import explain_end
from hpcdl.runs import leases
from hpcdl.runs.attempts import AttemptEnd, Cause
from hpcdl.runs.directory import RunDir
from tests.jobs.helpers import ends, log, wait_for_log
from tests.jobs.world import World, pretend_to_be_a_login_node
from tests.support import HPCDL, eventually, hpcdl, hpcdl_json

SUBMIT = ["submit", "--run-dir", "run", "--engine", "torch", "--cores", 1]
COMPLETES = {"state": "completed", "cause": "completed"}
SAVES = {"state": "timeout", "cause": "walltime", "resumable": True}


@pytest.fixture
def world(monkeypatch):
    pretend_to_be_a_login_node(monkeypatch)
    return World(RunDir(Path("run").absolute()), monkeypatch)


def submitted(world, *, start=False, **fields):
    api.submit(Request(command=["true"], run_dir="run", engine="torch", **fields))
    if start:
        world.start(world.jobs[-1])
    return world.jobs[-1]


def wrap(monkeypatch, program, text):
    """`$REAL` in `text` is the program that it stands in front of."""
    wrapper = Path("wrappers", program).absolute()
    wrapper.parent.mkdir(exist_ok=True)
    wrapper.write_text(f"#!/bin/bash\nREAL={shutil.which(program)}\n{text}\n")
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")


@pytest.mark.parametrize("damaged", ["run.json", "job.json", "submissions/1.json", "*.json"])
def test_cancel_reaches_the_job_of_a_damaged_run(world, damaged):
    job = submitted(world)
    for file in world.run.path.glob(damaged):
        file.write_text('{"format": 1, "na')
    api.cancel("run")
    assert job.state == "CANCELLED"


def test_cancel_fails_while_the_scheduler_is_down_and_the_job_then_does_nothing(world):
    job, world.is_down = submitted(world), True
    with pytest.raises(HpcdlError, match="may still be in the queue"):
        api.cancel("run")
    world.is_down = False
    assert "Repeat `hpcdl cancel" in api.why("run").advice
    world.start(job)
    assert (world.outputs, api.status("run").state) == ([], "cancelled")


def test_a_deleted_run_s_job_is_cancelled_by_its_id(world):
    job = submitted(world)
    shutil.rmtree("run")
    api.cancel_all([str(job.number)])
    assert job.state == "CANCELLED"


def test_wait_outlasts_the_cache_of_a_network_file_system(world, monkeypatch):
    job = submitted(world, start=True)
    world.finish(job, **COMPLETES)
    hidden = Path("run/attempts/1.json").rename("hidden")

    def tick(seconds):
        world.tick(seconds)
        if world.seconds > 60 and hidden.exists():
            hidden.rename("run/attempts/1.json")

    monkeypatch.setattr(time, "sleep", tick)
    assert api.status("run").state == "unknown"
    assert api.wait("run").state == "completed"


def test_a_clock_that_is_ahead_does_not_take_a_live_run_over(world, monkeypatch):
    submitted(world, start=True)
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 3600)
    world.lists_nothing = True
    assert api.status("run").state == "running"
    monkeypatch.setattr(time, "sleep", lambda _: leases.renew(world.run, world.jobs[0].lease))
    with pytest.raises(HpcdlError, match="in use"):
        leases.take_lease(world.run)


def test_a_run_goes_on_as_a_new_job_where_requeueing_is_refused(world):
    world.missing = {"scontrol"}
    world.finish(submitted(world, start=True, requeue=True), **SAVES)
    status = api.status("run")
    assert (status.state, status.job_id, len(world.live())) == ("pending", "2", 1)


def test_why_quotes_the_refusal_when_there_is_no_way_back(world):
    job = submitted(world, start=True, requeue=True)
    world.missing = {"scontrol", "sbatch"}
    world.finish(job, **SAVES)
    why = api.why("run")
    assert why.cause == "requeue_failed"
    assert "scontrol failed: wrapper: no" in why.summary


@pytest.mark.parametrize(
    ("reason", "cause", "advice"),
    [
        ("Priority", "pending", "sooner"),
        ("JobHeldAdmin", "pending", "on hold"),
        ("PartitionTimeLimit", "unsatisfiable", "request that fits"),
        ("QOSMaxWallDurationPerJobLimit", "unsatisfiable", "request that fits"),
    ],
)
def test_why_tells_a_wait_that_will_end_from_one_that_will_not(world, reason, cause, advice):
    submitted(world).reason = reason
    why = api.why("run")
    assert (why.cause, reason in why.summary, advice in why.advice) == (cause, True, True)


def test_advice_names_only_flags_that_exist_and_were_not_given():
    helps = {name: hpcdl(name, "--help").stdout for name in ("submit", "resume", "logs")}
    given = Request(command=["true"], requeue=True, retries=1, conda="mine")
    for cause in get_args(Cause):
        for detail in ("", "No module named 'timm'"):
            end = AttemptEnd(state="failed", cause=cause, rank=0, host="a", detail=detail)
            advice = explain_end(end, RunDir(Path("run"))).advice
            for command, words in re.findall(r"`hpcdl (\w+)([^`]*)`", advice):
                assert all(flag in helps[command] for flag in re.findall(r"--\w[\w-]*", words))
            advice = explain_end(end, RunDir(Path("run")), given).advice
            assert not re.search("--requeue|--retries|--conda", advice)


@pytest.mark.slow
def test_a_follower_runs_though_the_run_before_it_has_been_tidied_away():
    hpcdl("submit", "--run-dir", "first", "--wait", "--", "true")
    waits = "[ -e tidied ] || exit 1"
    hpcdl(*SUBMIT, "--after", "first", "--wait", "--", "sh", "-c", waits, status=1)
    shutil.rmtree("first")
    Path("tidied").touch()
    assert "gone" not in hpcdl("resume", "run", "--wait").stderr


def test_the_timeout_of_wait_bounds_a_hung_scheduler(monkeypatch):
    Path("site.yaml").write_text("scheduler: slurm\nask_scheduler: false\n")
    wrap(monkeypatch, "sbatch", "echo 7")
    wrap(monkeypatch, "squeue", "sleep 1000")
    hpcdl(*SUBMIT, "--site", "site.yaml", "--", "true")
    done = hpcdl("wait", "run", "--timeout", 1, status=1, timeout=100)
    assert "squeue gave no answer" in done.stderr


def test_waiting_on_a_sweep_asks_no_more_than_waiting_on_one_run(world, monkeypatch):
    def queries(runs):
        asked.clear()
        with pytest.raises(HpcdlError, match="still not over"):
            api.wait_all(runs, timeout_seconds=30)
        return len(asked)

    def obey(command, environment):
        asked.append(command)
        tasks = "".join(f"7_{n}|RUNNING|None\n" for n in range(1, 41))
        return tasks if command[0] == "squeue" else "7\n"

    asked = []
    monkeypatch.setattr(world, "obey", obey)
    sweep = [f"n={','.join(map(str, range(40)))}"]
    runs = api.submit_sweep(Request(command=["true", "{n}"], sweep=sweep, engine="torch"))
    assert 1 < queries(runs) <= queries(runs[:1]) + 1


@pytest.mark.parametrize("ending", ["echo 'error: Socket timed out' >&2; exit 1", "kill -9 $PPID"])
def test_a_job_whose_id_never_came_back_is_found_and_cancelled(cluster, ending, monkeypatch):
    program, hold = ("sbatch", "--hold") if cluster.scheduler == "slurm" else ("qsub", "-h")
    only_asks = '[[ " $* " =~ " --test-only "|" -w v " ]] && exec $REAL "$@"'
    wrap(monkeypatch, program, f'{only_asks}\n$REAL "$@" >/dev/null\n{ending}')
    hpcdl(*SUBMIT, f"--directive={hold}", "--", "true", status=None)
    status = hpcdl_json("status", "run")
    assert (status["state"], [status["job_id"]]) == ("pending", cluster.queued())
    assert "in use" in hpcdl("resume", "run", status=2).stderr
    hpcdl("cancel", "run")
    eventually(lambda: not cluster.queued())


@pytest.mark.sge
def test_another_run_s_damaged_file_does_not_queue_this_one_twice(sge):
    Path("runs/other").mkdir(parents=True)
    Path("runs/other/run.json").write_text('{"format": 1, "na')
    for node in ("node01", "node02"):
        sge.run("qconf", "-as", node, check=False)
    try:
        saves_once = ["sh", "-c", "[ $HPCDL_ATTEMPT != 1 ] || exit 75"]
        hpcdl(*SUBMIT, "--nodes", 2, "--requeue", "--wait", "--", *saves_once)
        eventually(lambda: not sge.queued())
    finally:
        sge.run("qconf", "-ds", "node01,node02", check=False)
    assert len(ends()) == 2
    assert "does nothing" not in log()


@pytest.mark.parametrize(("status", "cause"), [(0, "completed"), (1, "disk_full")])
def test_a_job_that_fills_its_disk_still_records_its_end(status, cause):
    fills = f"head -c 9000000 /dev/zero >$HPCDL_RUN_DIR/big; exit {status}"
    script = """mount -t tmpfs -o size=1m none disk
        "$@" submit --run-dir disk/run --wait -- sh -c "$0" >&2; "$@" why disk/run --json"""
    Path("disk").mkdir()
    in_namespace = ["unshare", "--map-root-user", "--mount", "bash", "-c", script, fills, *HPCDL]
    done = subprocess.run(in_namespace, capture_output=True, text=True, check=True)
    assert f'"cause": "{cause}"' in done.stdout


def test_no_grace_means_none():
    ignores = ["sh", "-c", "trap '' TERM USR1; echo ready; sleep 500"]
    patient = {"HPCDL_TIMERS": "cancel_grace=500"}
    hpcdl(*SUBMIT, "--grace", 0, "--", *ignores, env=patient)
    wait_for_log("] ready")
    hpcdl("cancel", "run")
    assert eventually(ends)[0]["cause"] == "cancelled"
