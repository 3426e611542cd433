"""From a laptop to each real scheduler, through a real sshd on the cluster's head."""

import json
import re
import subprocess

import pytest

from tests.support import ROOT, eventually

SUBMITTERS = {"slurm": "sbatch", "sge": "qsub"}
ECHO = ["submit", "--engine", "torch", "--cores", "1", "--time", "5m"]


def commit_all(laptop):
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "first"]):
        laptop.run("git", *words)
    return laptop.run("git", "rev-parse", "HEAD").stdout[:12]


def test_a_two_node_job_is_submitted_followed_explained_and_fetched(cluster, laptops):
    laptop, script = laptops(cluster), (ROOT / "labs/files/ddp.py").read_text()
    laptop.write({"train.py": script})
    commit = commit_all(laptop)
    uncommitted = "import socket\nopen(socket.gethostname() + '.out', 'w').write('edited')\n"
    laptop.write({"train.py": uncommitted + script})
    assert not cluster.on("head", "ls", "-A", laptop.home)
    shape = ["--nodes", 2, "--cpu", "--cores", 4, "--time", "10m"]

    said = laptop.hpcdl("submit", *shape, "--engine", "torch", "--", "python", "train.py")
    assert re.fullmatch(r"Submitted job \d+: \S+/runs/train-\S+\n", said.stdout)
    assert "Sent 1 file" in said.stderr and "Welcome" not in said.stderr
    assert "2 ranks learnt the weights 1.00 2.00 3.00" in laptop.hpcdl("logs", "-f").stdout
    assert laptop.hpcdl("wait").stdout == "completed\n"
    assert laptop.hpcdl("why", "train").stdout == "The run completed.\n"
    assert laptop.json("status", "train")["scheduler"] == cluster.scheduler
    assert f"{commit}, with uncommitted changes" in laptop.hpcdl("status", "train").stdout
    assert (
        json.loads(laptop.hpcdl("site", "show", "--json").stdout)["scheduler"] == cluster.scheduler
    )
    assert cluster.scheduler in laptop.hpcdl("doctor", status=None).stdout
    assert laptop.json("usage")["elapsed_seconds"] > 0
    assert "nothing to cancel" in laptop.hpcdl("cancel", "train").stderr
    assert "no run has" in laptop.hpcdl("why", "nothing", status=2).stderr
    copy = laptop.reach(laptop.hpcdl("fetch", "train").stdout.strip())

    assert sorted(path.name for path in copy.glob("stage/*.out")) == ["node01.out", "node02.out"]
    assert "learnt" in laptop.run("hpcdl", "logs", "train").stdout
    assert laptop.authentications == 1


def test_a_job_is_cancelled_and_resumed_and_its_failure_explained(cluster, laptops):
    laptop, go = laptops(cluster), "until [ -e $HPCDL_RUN_DIR/go ]; do sleep 0.2; done; exit 3"
    run = laptop.json(*ECHO, "--", "sh", "-c", go)["run"]
    assert laptop.hpcdl("cancel", "sh").stdout == f"Cancelled {run}\n"
    subprocess.run(["touch", f"{run}/go"], check=True)
    assert "exited with status 3" in laptop.hpcdl("resume", "sh", "--wait", status=1).stderr
    assert laptop.json("why")["cause"] == "rank_failed"


@pytest.mark.parametrize("fault", ["mends at once", "stays down", "kills hpcdl there"])
def test_a_link_cut_as_the_scheduler_takes_the_job_leaves_one_job(cluster, laptops, fault):
    laptop, submitter = laptops(cluster), SUBMITTERS[cluster.scheduler]
    calls, gate = laptop.folder / "calls", laptop.folder / "gate"
    wrapper = laptop.home_there / "bin" / submitter
    wrapper.write_text(
        f'#!/bin/sh\n/usr/bin/{submitter} "$@" || exit\n'
        f'case "$*" in *--test-only*|*"-w v"*) exit;; esac; echo queued >>{calls}\n'
        f"until [ -e {gate} ]; do sleep 0.1; done\n"
    )
    wrapper.chmod(0o755)
    command = [*ECHO, "--", "echo", "once"]
    with laptop.starting(*command) as first:
        eventually(calls.exists)
        there = laptop.processes_there("--remote-call")
        laptop.cut(stay_down=fault != "mends at once")
        if fault == "kills hpcdl there":
            there[0].kill()
        assert any("was cut" in line for line in first.stderr)
        gate.touch()
        errors, output = first.stderr.read(), first.stdout.read()
        assert first.wait() == (0 if fault == "mends at once" else 255), errors
    if fault != "mends at once":
        assert "The job may be queued. Repeat the very same command" in errors
        laptop.mend()
        again = laptop.hpcdl(*command)
        assert "no second one is queued" in again.stderr
        output = again.stdout
    [run] = laptop.json("status")
    assert output.startswith("Submitted job") and run["run"] in output
    assert laptop.hpcdl("logs", "-f").stdout.count("] once") == 1
    assert calls.read_text() == "queued\n"
