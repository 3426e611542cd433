import psutil
import pytest

RUN = ["run", "--run-dir", "run", "--cpu"]
TWO = [*RUN, "--ranks-per-node", "2", "--engine", "torch"]
ENGINES = ["torch", pytest.param("horovod", marks=pytest.mark.horovod)]


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
