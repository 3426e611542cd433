"""What the speed benchmarks share: commands run in turn, with their time and peak memory."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

HPCDL = (sys.executable, "-m", "hpcdl")
PLAIN_SCRIPT = Path(__file__).resolve().with_name("plain_torch.py")
CORES = len(os.sched_getaffinity(0))
# Each net's batch for one rank, and the steps to time.
NETS = {"lenet": (64, 100), "cifar10_full": (100, 16), "alexnet": (32, 3)}
ALL_NETS = NETS | {"resnet50": (16, 3)}

Figures = dict[str, float]


class Finished(NamedTuple):
    stdout: str
    stderr: str
    seconds: float
    peak_mb: float  # the resident size of its largest process

    def report(self) -> dict[str, Any]:
        return {**json.loads(self.stdout.splitlines()[-1]), "peak_mb": self.peak_mb}


def run(*command: object, folder: Path | None = None, threads: int = CORES) -> Finished:
    counts = {f"{library}_NUM_THREADS": str(threads) for library in ("OMP", "MKL", "OPENBLAS")}
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), cwd=folder, env=os.environ | counts, stdout=out, stderr=errors
        )
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        out.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{errors.read()[-2000:]}")
        return Finished(out.read(), errors.read(), seconds, usage.ru_maxrss * 1024 / 1e6)


def time_command(net: str, *flags: object) -> tuple[object, ...]:
    batch, steps = ALL_NETS[net]
    sizes = ("--batch-size", batch, "--iterations", steps)
    return *HPCDL, "time", "--model", net, *sizes, *flags, "--json"


def hpcdl_time(net: str, *flags: object, threads: int = CORES) -> dict[str, Any]:
    return run(*time_command(net, *flags), threads=threads).report()


def plain_script(net: str) -> tuple[object, ...]:
    """The baseline's file and arguments, for Python or torchrun to run."""
    batch, steps = NETS[net]
    return PLAIN_SCRIPT, net, "--batch", batch, "--iterations", steps


def alternate(
    contenders: Mapping[str, Callable[[], Mapping[str, Any]]], rounds: int
) -> dict[str, Figures]:
    """Each one's median figures. They take turns, so that a slow minute costs all alike."""
    reports: dict[str, list[Mapping[str, Any]]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            reports[name].append(contender())
            print(f"  {name}: {reports[name][-1]['step_ms']:.2f} ms", file=sys.stderr)
    return {
        name: {
            key: statistics.median(report[key] for report in found)
            for key, value in found[0].items()
            if isinstance(value, float)
        }
        for name, found in reports.items()
    }
