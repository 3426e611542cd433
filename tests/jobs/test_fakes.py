"""The whole path on LSF and PBS, through stand-ins that follow their manuals."""

import json
from pathlib import Path

import pytest

from tests.jobs.helpers import AWKWARD, COUNTER, ECHO, echoed, ends, log, wait_for_log
from tests.support import eventually, hpcdl, hpcdl_json

SUBMIT = ["submit", "--run-dir", "run", "--engine", "torch"]
both = pytest.mark.parametrize("scheduler", ["lsf", "pbs"])


def test_sixty_four_lsf_hosts_give_the_right_hostfile(fake):
    fake("lsf", site="nodes: {cores: 16}")  # 1,024 slots, so LSB_HOSTS is not set
    reply = hpcdl_json(*SUBMIT, "--nodes", 64, "--cpu", "--wait", "--", "true")
    assert (reply["job_id"], reply["state"]) == ("101", "completed")
    assert Path("run/x64.hosts").read_text() == "".join(f"node{n:02d}\n" for n in range(1, 65))


@pytest.mark.slurm
@pytest.mark.horovod
def test_lsf_runs_a_timing_job_through_mpirun_and_blaunch(slurm, fake):
    fake("lsf", on=slurm)  # which only lends its hosts
    timing = ["hpcdl", "time", "--model", "lenet", "--iterations", 3]
    hpcdl("submit", "--run-dir", "run", "--nodes", 2, "--cpu", "--wait", "--", *timing)
    assert "2 ranks on 2 nodes, engine horovod" in log()
    assert "ip2" in log()


@both
def test_a_job_a_sweep_and_a_follower(fake, scheduler):
    fake(scheduler)
    hpcdl(*SUBMIT, "--nodes", 2, "--", *ECHO, *AWKWARD, env={"INHERITED": "yes"})
    sweep = ["--run-dir", "sweep", "--sweep", "n=1,2", "--after", "run"]
    hpcdl("submit", *sweep, "--wait", "--", *ECHO, "{n}")
    assert [rank["arguments"] for rank in echoed()] == [AWKWARD] * 2
    assert {rank["environment"]["INHERITED"] for rank in echoed()} == {"yes"}
    assert {rank["cwd"] for rank in echoed()} == {str(Path.cwd())}
    assert [echoed(f"sweep/{n}")[0]["arguments"] for n in (1, 2)] == [["1"], ["2"]]


@both
@pytest.mark.clocked
def test_a_script_outlives_its_walltime(fake, scheduler):
    fake(scheduler)
    hpcdl(*SUBMIT, "--requeue", "--time", "12s", "--grace", 4, "--wait", "--", *COUNTER, 80)
    assert len(ends()) > 1
    assert log().count("counting from 0") == 1


@both
def test_cancel_never_requeues(fake, scheduler):
    cluster = fake(scheduler)
    hpcdl(*SUBMIT, "--requeue", "--", *COUNTER, 3000)
    wait_for_log("counting")
    hpcdl("cancel", "run")
    eventually(lambda: json.loads((cluster.folder / "101.json").read_text())["state"] == "ended")
    assert [end["state"] for end in ends()] == ["cancelled"]
    assert len(list(cluster.folder.glob("*.sh"))) == 1


@both
def test_a_refused_submission_shows_the_reason_and_leaves_nothing(fake, scheduler):
    fake(scheduler)
    done = hpcdl(*SUBMIT, "--nodes", 65, "--", "true", status=1)
    assert ("Too many tasks" if scheduler == "lsf" else "resource limits") in done.stderr
    assert not Path("run").exists()


@both
def test_site_init_learns_the_shape(fake, scheduler):
    fake(scheduler)
    hpcdl("site", "init", "mine")
    site = json.loads(hpcdl("site", "show", "mine", "--json").stdout)
    assert (site["scheduler"], site["nodes"]["cores"], site["nodes"]["count"]) == (
        scheduler,
        16,
        64,
    )
    assert "--force" in hpcdl("site", "init", "mine", status=2).stderr
    assert "mine" in hpcdl("site", "list").stdout


def test_status_and_cancel_over_a_thousand_runs_make_one_query_each(fake):
    cluster = fake("lsf")
    for number in range(1000):
        run = Path("runs", f"r{number}")
        run.mkdir(parents=True)
        (run / "run.json").write_text('{"format": 1, "name": "r"}')
        record = {"format": 1, "scheduler": "lsf", "job_id": f"7[{number + 1}]"}
        (run / "job.json").write_text(json.dumps(record))
        (cluster.folder / f"7[{number + 1}].json").write_text('{"state": "waiting"}')
    assert [status["state"] for status in hpcdl_json("status")] == ["pending"] * 1000
    assert (cluster.folder / "calls").read_text().split() == ["bjobs"]

    hpcdl("cancel", "r1", "r2", "r3")
    assert (cluster.folder / "calls").read_text().split() == ["bjobs", "bjobs", "bkill"]

    (cluster.folder / "7[5].json").unlink()
    assert hpcdl_json("status", "r4")["state"] == "unknown"  # forgotten is not completed
    (cluster.folder / "bin" / "bjobs").write_text("#!/bin/sh\necho LSF is down >&2; exit 255")
    done = hpcdl("status", "r5", "--json")
    assert json.loads(done.stdout)["state"] == "unknown"
    assert "LSF is down" in done.stderr


@pytest.mark.clocked
def test_waiting_asks_the_scheduler_ever_less_often(fake):
    cluster = fake("lsf")
    Path("run").mkdir()
    Path("run/run.json").write_text('{"format": 1, "site": {"poll_seconds": 1}}')
    Path("run/job.json").write_text('{"format": 1, "scheduler": "lsf", "job_id": "7"}')
    (cluster.folder / "7.json").write_text('{"state": "waiting"}')
    assert "still not over" in hpcdl("wait", "run", "--timeout", 12, status=1).stderr
    assert 2 <= len((cluster.folder / "calls").read_text().split()) <= 5  # at 0, 1, 2.5, 4.75, 8 s


def test_an_sbatch_without_a_cluster_points_to_the_local_scheduler():
    Path("sbatch").write_text(
        "#!/bin/sh\necho 'sbatch: fatal: Could not establish a configuration source' >&2; exit 1\n"
    )
    Path("sbatch").chmod(0o755)
    command = [*SUBMIT, "--scheduler", "slurm", "--", "/bin/true"]
    assert "--scheduler local" in hpcdl(*command, env={"PATH": str(Path.cwd())}, status=2).stderr
