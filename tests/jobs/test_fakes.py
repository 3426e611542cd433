"""The stand-ins against the real schedulers' transcripts, and what only a stand-in can show."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.clusters.transcripts import transcript
from tests.jobs.helpers import log
from tests.support import hpcdl, hpcdl_json

SUBMIT = ["submit", "--run-dir", "run", "--engine", "torch"]


def test_sixty_four_lsf_hosts_give_the_right_hostfile(fake):
    fake("lsf", nodes=64, cores=16)  # 1,024 slots, so LSB_HOSTS is not set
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


@pytest.mark.slurm
@pytest.mark.horovod
@pytest.mark.parametrize("kind", ["pbs", "lava"])
def test_mpirun_spans_nodes_through_a_launcher_that_has_no_shell(slurm, fake, kind):
    fake(kind, on=slurm)
    flags = ["--run-dir", "run", "--nodes", 2, "--engine", "horovod", "--wait"]
    hpcdl("submit", *flags, "--", "hostname")
    assert "[rank 1] node02" in log()


@pytest.mark.parametrize(
    ("kind", "name", "pattern"),
    [
        ("pbs", "openpbs-errors", r"echo true \| qsub.*|qdel 999.head"),
        ("pbs", "openpbs-history", r"echo true \| qsub.*"),
        ("lava", "volclava-errors", "bsub .*"),
        ("lava", "volclava-jobs", "bjobs -o 'jobid jobindex.*|bkill 999"),
    ],
)
def test_a_stand_in_takes_and_refuses_what_the_real_one_did(fake, kind, name, pattern):
    def gist(reply):
        return reply.returncode, re.sub(r"\d+", "N", reply.stdout), reply.stderr.split("\n")[0]

    fake(kind)
    replies = [reply for reply in transcript(name) if re.fullmatch(pattern, reply.args)]
    assert replies
    for real in replies:
        ours = subprocess.run(["bash", "-c", real.args], capture_output=True, text=True)
        assert gist(ours) == gist(real), real.args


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
