"""Ranks that train several runs in turn, to pay for importing torch once."""

import sys
from pathlib import Path

from hpcdl.engines.join import granted_gpu_count, joined
from hpcdl.runs.directory import RunDir
from hpcdl.train.loop import train
from hpcdl.train.stopping import StopTrigger
from hpcdl.train.tuning import tuned_process
from tests.train.harness import plan_of

if __name__ == "__main__":
    with tuned_process(), joined(gpus=granted_gpu_count()) as engine:
        for path in sys.argv[1:]:
            run = RunDir(Path(path))
            assert train(run, plan_of(run), engine, StopTrigger()) == 0
