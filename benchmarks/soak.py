"""Many small jobs on a real scheduler that is having a bad day. It needs root.

    python benchmarks/soak.py slurm|sge [--jobs 100] [--seed 0]

One scheduler command in five fails or hangs, before or after it acts, inside the jobs too. Submit
commands, supervisors, ranks and jobs are killed at random moments. Each job keeps a ledger of what
it really did, and what hpcdl says is held to that.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CLUSTERS = Path(__file__).resolve().parent.parent / "tests" / "clusters"
HPCDL = [sys.executable, "-m", "hpcdl"]
TIMERS = "scheduler_command=8,late_job=20"
PATIENCE_SECONDS = 400
USERS = 12


@dataclass(frozen=True)
class Dialect:
    commands: list[str]
    no_answer: str
    list_jobs: list[str]
    delete: str
    flags: list[str]


DIALECTS = {
    "slurm": Dialect(
        ["sbatch", "squeue", "scancel", "scontrol", "sacct", "sinfo"],
        "error: Socket timed out on send/recv operation",
        ["squeue", "-h"],
        "scancel",
        [],
    ),
    "sge": Dialect(
        ["qsub", "qstat", "qdel", "qacct", "qconf", "qhost"],
        "error: failed receiving gdi request response for mid=1 (got syncron message receive "
        "timeout error).",
        ["qstat"],
        "qdel",
        ["--project", "rse-training"],
    ),
}
# The state after each fate. Grid Engine keeps no word of who ended a job that `qdel` killed.
FATES = {
    "completes": {"completed"},
    "fails": {"failed"},
    "saves": {"completed"},
    "is cancelled": {"cancelled"},
    "loses its supervisor": {"failed"},
    "loses its rank": {"failed"},
    "is deleted by hand": {"cancelled"},
}
WRAPPER = """#!/bin/bash
roll=$((SRANDOM % 20))
echo $((roll < 4)) >>{tally}
((roll < 4)) || exec {real} "$@"
((roll % 2)) && {real} "$@" >/dev/null 2>&1
((roll < 2)) && sleep 20
echo '{no_answer}' >&2
exit 1
"""
JOB = """
exec 9>lock
flock -n 9 || echo overlap >>ledger
echo "start $HOSTNAME $$" >>ledger
case $(cat plan) in
    fails) exit 3 ;;
    saves) echo completes >plan; exit 75 ;;
    completes) echo done >>ledger ;;
    *) exec sleep 1234 ;;
esac
"""


class BrokenPromiseError(Exception):
    pass


def check(holds: object, otherwise: str) -> None:
    if not holds:
        raise BrokenPromiseError(otherwise)


def eventually(condition: Callable[[], Any], what: str) -> Any:
    give_up = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        check(time.monotonic() < give_up, f"{what} never happened")
        time.sleep(1)
    return result


@dataclass
class Life:
    """One run, and a user who knows of it only what hpcdl says."""

    folder: Path
    fate: str
    dialect: Dialect
    real: Path  # the scheduler's own commands
    draws: random.Random

    def live(self) -> None:
        self.folder.mkdir()
        (self.folder / "plan").write_text(self.fate)
        flags = ["--run-dir", "run", "--cores", "1", "--time", "20m", "--requeue"]
        self.queue(["submit", *flags, *self.dialect.flags, "--", "bash", "-c", JOB], at_once=1)
        self.meet_fate()
        if self.expect(FATES[self.fate]) != "completed":
            (self.folder / "plan").write_text("completes")
            self.queue(["resume", "run"], at_once=2)
            self.expect({"completed"})
        check(self.hpcdl("resume", "run").returncode, "a completed run was resumed")

    def audit(self) -> None:
        words = Counter(line[0] for line in self.ledger())
        most = 1 if self.fate == "completes" else 2
        check(not words["overlap"] and words["start"] <= most, f"it ran twice: {dict(words)}")
        check(words["done"] == 1, f"it completed {words['done']} times")

    def queue(self, command: list[str], at_once: int) -> None:
        """Again only when `status` has said that the last try gave no job."""
        before = self.status().get("attempts", 0)

        def is_queued() -> bool:
            processes = [self.start(*command) for _ in range(at_once)]
            if self.draws.random() < 0.3:
                time.sleep(self.draws.uniform(0, 4))
                processes[0].send_signal(
                    self.draws.choice([signal.SIGKILL, signal.SIGINT, signal.SIGHUP])
                )
            if 0 in [process.wait() for process in processes]:
                return True
            now = self.status()
            return now.get("state") in ("pending", "running") or now.get("attempts", 0) > before

        eventually(is_queued, command[0])

    def meet_fate(self) -> None:
        if self.fate == "is cancelled":
            time.sleep(self.draws.uniform(0, 8))
            eventually(lambda: self.hpcdl("cancel", "run").returncode == 0, "cancel")
        elif self.fate.startswith(("loses", "is deleted")):
            _, host, pid = eventually(self.ledger, "the start")[0]
            time.sleep(self.draws.uniform(0, 3))
            if self.fate == "loses its supervisor":
                pid = str(json.loads((self.folder / "run/leases/1.json").read_text())["pid"])
            command = [self.real / "on", host, "kill", "-9", pid]
            if self.fate == "is deleted by hand":
                command = [self.real / self.dialect.delete, self.status()["job_id"]]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def expect(self, states: set[str]) -> str:
        self.hpcdl("wait", "run", "--timeout", str(PATIENCE_SECONDS))
        state = str(self.status().get("state"))
        check(state in states, f"it is said to be {state}")
        return state

    def status(self) -> dict[str, Any]:
        """Once it is known. Empty if there is no run."""

        def known() -> list[dict[str, Any]]:
            said = json.loads(self.hpcdl("status", "run", "--json").stdout or "{}")
            return [said] if said.get("state") != "unknown" else []

        return dict(eventually(known, "a known state")[0])

    def ledger(self) -> list[list[str]]:
        with suppress(FileNotFoundError):
            return [line.split() for line in (self.folder / "ledger").read_text().splitlines()]
        return []

    def start(self, *words: str, output: int | None = None) -> "subprocess.Popen[str]":
        with (self.folder / "transcript").open("a") as log:
            print(f"{time.strftime('%X')} $ hpcdl", *words[:2], file=log, flush=True)
            return subprocess.Popen(
                [*HPCDL, *words], cwd=self.folder, stdout=output or log, stderr=log, text=True
            )

    def hpcdl(self, *words: str) -> "subprocess.CompletedProcess[str]":
        process = self.start(*words, output=subprocess.PIPE)
        said = process.communicate()[0]
        return subprocess.CompletedProcess(words, process.returncode, said)


@contextmanager
def unreliable_cluster(name: str, top: Path) -> Iterator[Path]:
    """Puts wrappers on PATH, and yields the folder of the real commands."""
    dialect, real, wrappers = DIALECTS[name], top / "c" / "bin", top / "wrappers"
    try:
        subprocess.run([CLUSTERS / f"{name}-up.sh", top / "c"], check=True, capture_output=True)
        wrappers.mkdir()
        for command in dialect.commands:
            text = WRAPPER.format(
                real=real / command, tally=top / "tally", no_answer=dialect.no_answer
            )
            (wrappers / command).write_text(text)
            (wrappers / command).chmod(0o755)
        os.environ["PATH"] = f"{wrappers}:{real}:/usr/bin"
        os.environ |= {f"XDG_{kind}_HOME": str(top / kind) for kind in ("STATE", "CONFIG", "CACHE")}
        os.environ |= {"HPCDL_SITE": name, "HPCDL_TIMERS": TIMERS}
        yield real
    finally:
        os.environ["PATH"] += ":/usr/sbin"
        subprocess.run([CLUSTERS / f"{name}-down.sh", top / "c"], check=False)


def problem_with(life: Life, step: Callable[[Life], None]) -> list[str]:
    try:
        step(life)
    except BrokenPromiseError as error:
        print(problem := f"{life.folder}, which {life.fate}: {error}", flush=True)
        return [problem]
    return []


def left_behind(dialect: Dialect, real: Path) -> list[str]:
    listings = [[real / dialect.list_jobs[0], *dialect.list_jobs[1:]]]
    listings += [[real / "on", node, "pgrep", "-af", "sleep 1234"] for node in ("node01", "node02")]
    said = (subprocess.run(line, capture_output=True, text=True).stdout for line in listings)
    return [f"left behind: {line}" for text in said for line in text.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scheduler", choices=DIALECTS)
    parser.add_argument("--jobs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    top, dialect = Path(tempfile.mkdtemp(prefix="soak-", dir="/tmp")), DIALECTS[arguments.scheduler]
    with unreliable_cluster(arguments.scheduler, top) as real, ThreadPoolExecutor(USERS) as users:
        lives = [
            Life(top / str(n), fate, dialect, real, random.Random(f"{arguments.seed} {n}"))
            for n, fate in enumerate(
                random.Random(arguments.seed).choices(list(FATES), k=arguments.jobs)
            )
        ]
        found = list(users.map(lambda life: problem_with(life, Life.live), lives))
        time.sleep(20)  # in which a job that should not exist would start
        found += [problem_with(life, Life.audit) for life in lives]
        found.append(remains := left_behind(dialect, real))
    problems, tally = sum(map(len, found)), (top / "tally").read_text().split()
    print(*remains, sep="\n")
    print(f"{len(lives)} runs: {dict(Counter(life.fate for life in lives))}")
    print(f"{tally.count('1')} of {len(tally)} scheduler commands failed or hung")
    if problems:
        sys.exit(f"{problems} broken promises. The runs are in {top}.")
    print("Every run ended in its true state, none ran twice, and nothing was left behind.")
    shutil.rmtree(top)


if __name__ == "__main__":
    main()
