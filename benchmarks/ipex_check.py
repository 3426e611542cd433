"""Train with IPEX and without it, and compare the weights and the step times.

python -m venv /tmp/ipex && /tmp/ipex/bin/pip install '.[ipex]'
/tmp/ipex/bin/python benchmarks/ipex_check.py
"""

import sys
import tempfile
from pathlib import Path

from safetensors.numpy import load_file
from side_by_side import HPCDL, run

from hpcdl.runs import metrics
from hpcdl.runs.directory import RunDir

TOLERANCE = 1e-4
NETS = ("lenet", "async_straggler:SlowedLeNet")  # Caffe's layers, and an nn.Module


def main() -> None:
    for net in NETS:
        weights, step_ms = [], []
        for ipex in ("true", "false"):
            settings = (f"net={net}", f"ipex={ipex}", "max_iter=20", "display=10")
            flags = [f"--set={setting}" for setting in (*settings, "test_interval=0")]
            with tempfile.TemporaryDirectory() as name:
                command = ("train", "--solver", "lenet_solver.yaml", "--run-dir", name)
                done = run(*HPCDL, *command, *flags, folder=Path(__file__).parent)
                if ("Using IPEX" in done.stdout + done.stderr) != (ipex == "true"):
                    sys.exit(f"ipex={ipex} was not obeyed. Is IPEX installed, for this torch?")
                directory = RunDir(Path(name))
                weights.append(load_file(directory.model))
                step_ms.append(metrics.read(directory)[-2]["step_ms"])
        gap = max(float(abs(blob - weights[1][key]).max()) for key, blob in weights[0].items())
        print(f"{net}: {step_ms[0]:.1f} ms with, {step_ms[1]:.1f} without; weights {gap:.1e} apart")
        if not gap < TOLERANCE:
            sys.exit("IPEX changed the result.")


if __name__ == "__main__":
    main()
