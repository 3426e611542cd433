"""How busy four slots stay with many short runs, on a real Slurm in private namespaces (as root).

    python benchmarks/packing.py [--runs 200] [--seconds 4] [--only pack,array]

Busy is the time that the runs' commands took, over four times the time from the submit command's
start to the last run's end. The runs sleep, so two ways are timed at once, each on its own four
of the node's CPUs. HyperQueue is included if its Python package can be imported.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

CLUSTERS = Path(__file__).parent.parent / "tests" / "clusters"
SLOTS = 4
HYPERQUEUE = """
import sys
from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

with LocalCluster(worker_config=WorkerConfig(cores=int(sys.argv[1]))) as cluster:
    client, job = cluster.client(), Job()
    for _ in range(int(sys.argv[2])):
        job.program(sys.argv[3:])
    client.wait_for_jobs([client.submit(job)])
"""


def commands(runs: int, work: list[str]) -> dict[str, list[str]]:
    sweep = [sys.executable, "-m", "hpcdl", "submit", "--scheduler", "slurm", "--cores", "1"]
    sweep += ["--run-dir", "sweep", "--sweep", f"n={','.join(map(str, range(runs)))}"]
    one_job = ["sbatch", f"--cpus-per-task={SLOTS}", "--wrap"]
    hyperqueue = shlex.join([sys.executable, "-c", HYPERQUEUE, str(SLOTS), str(runs), *work])
    return {
        "xargs": [*one_job, f"seq {runs} | xargs -n 1 -P {SLOTS} {shlex.join(work)}"],
        "pack": [*sweep, "--pack", str(SLOTS), "--throttle", "1", "--", *work, "{n}"],
        "array": [*sweep, "--throttle", str(SLOTS), "--", *work, "{n}"],
        **({"hyperqueue": [*one_job, hyperqueue]} if find_spec("hyperqueue") else {}),
    }


def measure(command: list[str], folder: Path, runs: int) -> tuple[float, float]:
    """The seconds until the last run has ended, and the fraction of them that slots were busy."""
    folder.mkdir()
    (stamps := folder / "stamps").touch()
    began = time.time()
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    while len(lines := stamps.read_text().splitlines()) < runs:
        if time.time() > max(began, stamps.stat().st_mtime) + 120:
            sys.exit(f"{folder.name}: only {len(lines)} runs have ended.")
        time.sleep(1)
    spans = [tuple(map(float, line.split())) for line in lines]
    seconds = max(end for _, end in spans) - began
    return seconds, sum(end - start for start, end in spans) / (SLOTS * seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--only", default="pack,array,hyperqueue")
    options = parser.parse_args()
    stamped = f"start=$EPOCHREALTIME; sleep {options.seconds}; echo $start $EPOCHREALTIME >>stamps"
    ways = commands(options.runs, ["bash", "-c", stamped])
    ways = {name: ways[name] for name in ["xargs", *options.only.split(",")] if name in ways}
    with tempfile.TemporaryDirectory(dir="/tmp") as top, ThreadPoolExecutor(2) as pool:
        cluster, size = Path(top, "slurm"), {"NODES": "1", "CPUS": str(2 * SLOTS)}
        environment = {"PATH": "/usr/sbin:/usr/bin", **size}
        subprocess.run([CLUSTERS / "slurm-up.sh", cluster], env=environment, check=True)
        os.environ.update(PATH=f"{cluster}/bin:{os.environ['PATH']}", XDG_STATE_HOME=top)
        try:
            timed = pool.map(lambda way: measure(ways[way], Path(top, way), options.runs), ways)
            results = dict(zip(ways, timed, strict=True))
        finally:
            subprocess.run([CLUSTERS / "slurm-down.sh", cluster], check=False)
    for way, (seconds, busy) in results.items():
        ratio = busy / results["xargs"][1]
        print(f"{way:<11} {seconds:6.1f} s  {busy:6.1%} busy  {ratio:6.1%} of xargs")


if __name__ == "__main__":
    main()
