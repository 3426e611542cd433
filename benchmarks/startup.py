"""How quickly the commands start, as ratios from one run: `python benchmarks/startup.py`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 21
BIN = Path(sys.executable).parent
HPCDL, RANK = str(BIN / "hpcdl"), [sys.executable, "-c", "pass"]
DRY_RUN = [HPCDL, "submit", "--dry-run", "--scheduler"]
RUN = [HPCDL, "run", "--cpu", "--ranks-per-node", "2", "--engine"]
TORCHRUN = [str(BIN / "torchrun"), "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]

# Each entry's commands are started together.
QUERIES = {
    "torchrun --help": [[str(BIN / "torchrun"), "--help"]],
    "hpcdl --help": [[HPCDL, "--help"]],
    "hpcdl status": [[HPCDL, "status"]],
    "hpcdl submit --dry-run, 64 nodes": [[*DRY_RUN, "lsf", "--nodes", "64", "--cpu"]],
    "hpcdl submit --dry-run, solver": [[*DRY_RUN, "slurm", "--solver", "lenet_solver.yaml"]],
}
LAUNCHES = {
    "two ranks, directly": [RANK, RANK],
    "hpcdl run --engine torch": [[*RUN, "torch", "--", *RANK]],
    "hpcdl run --engine auto": [[*RUN, "auto", "--", *RANK]],
    "torchrun": [[*TORCHRUN, "--no-python", *RANK]],
}


def seconds(commands: list[list[str]]) -> float:
    quiet, started = subprocess.DEVNULL, time.perf_counter()
    for process in [subprocess.Popen(line, stdout=quiet, stderr=quiet) for line in commands]:
        if process.wait():
            sys.exit(f"failed: {process.args!r}")
    return time.perf_counter() - started


def medians(cases: dict[str, list[list[str]]]) -> dict[str, float]:
    rounds = [{name: seconds(commands) for name, commands in cases.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in cases}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ |= {"HPCDL_SITE": "local", "XDG_STATE_HOME": folder}
        launches, queries = medians(LAUNCHES), medians(QUERIES)
    for name, time_taken in queries.items():
        share = time_taken / queries["torchrun --help"]
        print(f"{name:36}{time_taken:6.2f} s  {share:5.2f} of torchrun --help")
    for name, time_taken in launches.items():
        print(
            f"{name:36}{time_taken:6.2f} s  {time_taken - launches['two ranks, directly']:+5.2f} s"
        )


if __name__ == "__main__":
    main()
