"""Settling the engine, once, without importing torch."""

from collections.abc import Callable
from pathlib import Path

from hpcdl.base.errors import InputError, suggest
from hpcdl.base.horovod import horovod_gpu_support, horovod_problem
from hpcdl.base.log import warn
from hpcdl.base.mpi import find_mpirun
from hpcdl.launch.mpi_use import imports_horovod
from hpcdl.rank.environment import ENGINES

_NO_CUDA = (
    "this Horovod was built without CUDA, so it cannot use the job's GPUs. With a CUDA build of "
    "torch, load a CUDA module and run `hpcdl setup horovod`"
)


def settle_engine(
    choice: str,
    script: Path | None = None,
    *,
    other_python: bool = False,
    on_gpus: bool = False,
    needs_mpirun: Callable[[], bool] | None = None,
) -> str:
    """`needs_mpirun` is None for hpcdl's own ranks, which work on either engine.

    `script` is the user's, if one is run; `other_python` if it has an environment of its own;
    `on_gpus` if several ranks are to work on GPUs.
    Ranks under mpirun get torchrun's variables as well, so `horovod` also suits a DDP script.
    """
    if choice not in ENGINES:
        raise InputError(f"--engine cannot be {choice!r}. {suggest(choice, ENGINES)}")
    if choice == "torch":
        return choice
    is_horovod_script = script is not None and imports_horovod(script)
    if choice == "auto" and not is_horovod_script:
        if other_python or horovod_problem():
            return "torch"
        if needs_mpirun:
            return "horovod" if needs_mpirun() else "torch"
        return "torch" if on_gpus and horovod_gpu_support() != "nccl" else "horovod"
    if other_python:
        return "horovod"
    if problem := horovod_problem():
        if not (script and find_mpirun()):  # it may be TensorFlow's Horovod, or mpi4py
            raise InputError(
                f"the horovod engine cannot be used: {problem}. "
                "Run `hpcdl setup horovod`, or choose --engine torch."
            )
    elif on_gpus and horovod_gpu_support() == "none":
        if choice == "auto":  # the script may sum on the CPU
            warn(f"{_NO_CUDA}.")
        elif needs_mpirun is None or needs_mpirun():  # else it will not touch Horovod
            raise InputError(f"--engine horovod: {_NO_CUDA}. Or leave --engine out.")
    return "horovod"
