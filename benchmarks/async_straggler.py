"""LeNet's throughput on 3 workers of which one is five times slower: synchronous and async.

    python benchmarks/async_straggler.py

The last rank sleeps after each forward pass for four times what a step takes one rank alone.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from torch import Tensor, nn

from hpcdl.runs import metrics
from hpcdl.runs.directory import RunDir

NET = "async_straggler:SlowedLeNet"


class SlowedLeNet(nn.Sequential):
    input_shape = (1, 28, 28)

    def __init__(self) -> None:
        super().__init__(
            nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2),
            nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10),
        )  # fmt: skip
        last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 0)) - 1
        self.delay_seconds = float(os.environ.get("DELAY_SECONDS", 0)) * last

    def forward(self, x: Tensor) -> Tensor:
        time.sleep(self.delay_seconds * self.training)
        return super().forward(x)


def hpcdl(*arguments: object, delay_seconds: float = 0) -> str:
    return subprocess.check_output(
        [sys.executable, "-m", "hpcdl", *map(str, arguments)],
        env={**os.environ, "DELAY_SECONDS": str(delay_seconds), "OMP_NUM_THREADS": "1"},
        cwd=Path(__file__).parent,
        stderr=subprocess.DEVNULL,
    ).decode()


def main() -> None:
    step_ms = json.loads(hpcdl("time", "--model", NET, "--json"))["step_ms"]
    print(f"one worker alone: {step_ms:.1f} ms per step")
    for parallel, updates in (("data", 100), ("async", 300)):  # the same number of samples
        with tempfile.TemporaryDirectory() as folder:
            settings = (f"net={NET}", f"max_iter={updates}", "display=20", "test_interval=0")
            hpcdl(
                *("train", "--solver", "lenet_solver.yaml", "--ranks", 3, "--engine", "torch"),
                *("--parallel", parallel, "--run-dir", folder),
                *(word for setting in settings for word in ("--set", setting)),
                delay_seconds=4 * step_ms / 1e3,
            )
            steps = [r for r in metrics.read(RunDir(Path(folder))) if r["phase"] == "train"]
        rate = statistics.median(step["samples_per_second"] for step in steps)
        print(f"{parallel}: {rate:.0f} samples/s")


if __name__ == "__main__":
    main()
