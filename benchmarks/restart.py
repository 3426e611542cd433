"""On two real Slurm nodes (needs root): how long `stacks` takes, and a restart in place.

A restart is timed from the kill of a rank to the next logged step, and a fresh start from the
first attempt's lease to its first. Exits 1 if a restart takes 2 s more, or `stacks` over 5 s.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from side_by_side import HPCDL
from slow_link import slurm_cluster


def hpcdl(*words: str) -> None:
    subprocess.run([*HPCDL, *words], check=True, capture_output=True)


def first_step_at(run: Path, attempt: int) -> float:
    give_up = time.time() + 120
    while time.time() < give_up:
        text = (run / "metrics.jsonl").read_text() if (run / "metrics.jsonl").exists() else ""
        for record in map(json.loads, text.split("\n")[:-1]):
            if record["attempt"] == attempt and record["phase"] == "train":
                return float(record["time"])
        time.sleep(0.3)
    sys.exit((run / "logs" / "job.log").read_text())


def measure(commands: Path, engine: str) -> tuple[float, float, float]:
    flags = f"--run-dir {engine} --engine {engine} --nodes 2 --cores 1 --exclusive --restarts 1"
    keys = ("data=fashion-mnist-sample", "display=1", "snapshot=20", "test_initialization=false")
    settings = [f"--set={key}" for key in (*keys, "max_iter=100000")]
    hpcdl(
        "submit", "--scheduler", "slurm", *flags.split(), "--solver", "lenet_solver.yaml", *settings
    )
    first, lease = first_step_at(Path(engine), 1), Path(engine, "leases", "1.json")
    fresh = first - json.loads(lease.read_text())["started_at"]
    started = time.time()
    hpcdl("stacks", engine)
    stacks = time.time() - started
    on_node = [commands / "on", "node02"]
    rank = subprocess.check_output([*on_node, "pgrep", "-of", "m hpcdl.train$"], text=True)
    subprocess.run([*on_node, "kill", "-KILL", rank.strip()], check=True)
    killed_at = time.time()
    restart = first_step_at(Path(engine), 2) - killed_at
    hpcdl("cancel", engine)
    return fresh, restart, stacks


def main() -> int:
    is_slow = False
    with tempfile.TemporaryDirectory() as name, slurm_cluster(Path(name, "cluster")) as commands:
        os.chdir(name)
        os.environ |= {"PATH": f"{commands}:{os.environ['PATH']}", "XDG_STATE_HOME": name}
        for engine in ("torch", "horovod"):
            fresh, restart, stacks = measure(commands, engine)
            print(f"{engine}: start {fresh:.1f} s, restart {restart:.1f} s, stacks {stacks:.1f} s")
            is_slow |= restart > fresh + 2 or stacks > 5
    return int(is_slow)


if __name__ == "__main__":
    sys.exit(main())
