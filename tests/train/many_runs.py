"""Ranks that train several runs in turn, to pay for importing torch once."""

import sys
from pathlib import Path

from hpcdl.base.collector import importing_torch
from hpcdl.runs.directory import RunDir
from hpcdl.train.stopping import StopTrigger

if __name__ == "__main__":
    with importing_torch():
        from hpcdl.engines.join import granted_gpu_count, joined
        from hpcdl.train.loop import train
        from hpcdl.train.tuning import tuned_process
        from tests.train.harness import plan_of

    with tuned_process(), joined(gpus=granted_gpu_count()) as engine:
        for path in sys.argv[1:]:
            run = RunDir(Path(path))
            assert train(run, plan_of(run), engine, StopTrigger()) == 0
