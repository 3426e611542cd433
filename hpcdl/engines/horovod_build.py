"""Build Horovod against the installed torch and MPI, keep the wheel, and install it."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Mapping, Sequence
from importlib import invalidate_caches
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

from hpcdl.base.errors import HpcdlError
from hpcdl.base.files import replacing
from hpcdl.base.horovod import horovod_gpu_support, horovod_problem
from hpcdl.base.log import note, warn
from hpcdl.base.mpi import Mpi, find_mpirun, identify_mpi
from hpcdl.engines.horovod_recipe import HOROVOD, build_environment, cuda_home, patch_source

_PACKAGES = ("cffi", "cloudpickle", "packaging", "setuptools", "wheel")
_PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
_BYTES_PER_COMPILER = 2 << 30
_BUILD_ERROR = re.compile(r"CMake Error|[\d)]: (fatal )?error\b|nvcc fatal|\bld: ")


def default_wheel_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hpcdl" / "wheels"


def set_up(
    wheel_dir: Path, check: Callable[[], str], *, quick: bool = False, rebuild: bool = False
) -> str:
    """Leave a working Horovod in this environment. `check` describes it, or raises."""
    mpi = _mpi()
    if not rebuild and find_spec("horovod"):
        try:
            if problem := horovod_problem():
                raise HpcdlError(f"{problem}.")
            if cuda_home() and horovod_gpu_support() != "nccl":
                raise HpcdlError("it was built without NCCL, and now there is a CUDA toolkit.")
            return check()
        except HpcdlError as error:
            note(f"The installed Horovod will be replaced: {error}")
    if torch.version.cuda and not cuda_home():
        warn("there is no nvcc, so Horovod is built for the CPU only. Load a CUDA module for GPUs.")
    folder = wheel_dir.resolve() / wheel_key(quick=quick)
    if missing := [name for name in _PACKAGES if not find_spec(name)]:
        _run("installing Horovod's requirements", [*_PIP, "install", *missing])
    wheel = None if rebuild else next(folder.glob("horovod-*.whl"), None)
    if wheel:
        note(f"Reusing {wheel}")
    else:
        wheel = _build(folder, mpi, quick=quick)
    _run("installing Horovod", [*_PIP, "install", "--no-deps", "--force-reinstall", str(wheel)])
    invalidate_caches()
    return check()


def wheel_key(*, quick: bool) -> str:
    """Everything that a wheel is tied to, as a folder name."""
    mpi = _mpi()
    architectures = re.findall(r"\d+", os.environ.get("HOROVOD_BUILD_CUDA_CC_LIST", ""))
    parts = [
        f"torch{version('torch')}",
        f"python{sys.version_info.major}.{sys.version_info.minor}",
        f"{mpi.flavour}{mpi.version}",
        platform.machine(),
        *(["nccl", *(f"sm{number}" for number in architectures)] if cuda_home() else ["cpu"]),
    ]
    return "-".join(parts + ["quick"] * quick)


def _mpi() -> Mpi:
    if (mpirun := find_mpirun()) is None:
        raise HpcdlError(
            "Horovod needs mpirun, which is not in PATH: "
            "load your site's MPI module (Debian: openmpi-bin)."
        )
    return identify_mpi(mpirun)


def _build(folder: Path, mpi: Mpi, *, quick: bool) -> Path:
    cuda = cuda_home()
    environment = {"MAKEFLAGS": os.environ.get("MAKEFLAGS", f"-j{_compilers_at_once()}")}
    environment |= build_environment(mpi, cuda)
    _require(shlex.split(environment["CXX"])[0], "load a C++20 compiler, such as GCC 11 or later")
    if not mpi.launcher.with_name("mpicxx").exists():
        _require("mpicxx", "load your site's MPI module (Debian: libopenmpi-dev)")
    _require("cmake", "load a CMake module, or run `pip install cmake`")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="hpcdl-horovod-") as name:
        scratch = Path(name)
        alone = ["--no-deps", "--no-build-isolation"]  # an isolated build would not see torch
        download = [*_PIP, "download", *alone, "--no-binary", "horovod", "-d", name, HOROVOD]
        _run("downloading Horovod", download, environment)
        with tarfile.open(next(scratch.glob("horovod-*.tar.gz"))) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(scratch / "source")
        (source,) = (scratch / "source").iterdir()
        patch_source(source, cuda=cuda is not None, quick=quick)
        note(f"Building {HOROVOD} for torch {torch.__version__}. This takes some minutes.")
        build = [*_PIP, "wheel", "--verbose", "--no-cache-dir", *alone, "-w", name, str(source)]
        _run("building Horovod", build, environment, log=folder / "build.log")
        (built,) = scratch.glob("horovod-*.whl")
        with replacing(folder / built.name) as aside:
            shutil.copyfile(built, aside)
    return folder / built.name


def _compilers_at_once() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2
    return max(1, min(cores, 8, psutil.virtual_memory().available // _BYTES_PER_COMPILER))


def _require(program: str, fix: str) -> None:
    if not shutil.which(program):
        raise HpcdlError(f"Horovod needs {program}, which is not in PATH: {fix}.")


def _run(
    task: str,
    command: Sequence[str],
    environment: Mapping[str, str] | None = None,
    *,
    log: Path | None = None,
) -> None:
    done = subprocess.run(
        command,
        env={**os.environ, **(environment or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    if log:
        log.write_text(done.stdout, encoding="utf-8")
    if done.returncode:
        where = f" The whole output is in {log}." if log else ""
        raise HpcdlError(f"{task} failed.{where} It said:\n{first_error(done.stdout)}")


def first_error(output: str) -> str:
    """pip ends with a traceback of its own, far below what CMake or the compiler said."""
    lines = output.splitlines()
    first = next((n for n, line in enumerate(lines) if _BUILD_ERROR.search(line)), None)
    return "\n".join(lines[-15:] if first is None else lines[first : first + 8])
