"""Build Horovod against the installed torch and MPI, install it, and check it on two ranks."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

from hpcdl.base.errors import HpcdlError
from hpcdl.base.files import replacing
from hpcdl.base.log import note, warn

HOROVOD = "horovod==0.28.1"
_PACKAGES = ("cffi", "cloudpickle", "packaging", "setuptools", "wheel")
_PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
_BYTES_PER_COMPILER = 2 << 30
_CHECK_TIMEOUT_SECONDS = 300


def default_wheel_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hpcdl" / "wheels"


def set_up(wheel_dir: Path, *, quick: bool = False, rebuild: bool = False) -> str:
    """Leave a working Horovod in this environment, and describe it."""
    _require("mpirun", "load your site's MPI module (Debian: openmpi-bin)")
    if not rebuild and find_spec("horovod"):
        try:
            return check()
        except HpcdlError:
            note("The installed Horovod does not work here, so it will be replaced.")
    folder = wheel_dir.resolve() / wheel_key(quick=quick)
    if missing := [name for name in _PACKAGES if not find_spec(name)]:
        _run("installing Horovod's requirements", [*_PIP, "install", *missing])
    wheel = None if rebuild else next(folder.glob("horovod-*.whl"), None)
    if wheel:
        note(f"Reusing {wheel}")
    else:
        wheel = _build(folder, quick=quick)
    _run("installing Horovod", [*_PIP, "install", "--no-deps", "--force-reinstall", str(wheel)])
    return check()


def wheel_key(*, quick: bool) -> str:
    """Everything that a wheel is tied to, as a folder name."""
    banner = _run("asking for MPI's version", ["mpirun", "--version"]).strip()
    number = re.search(r"\d+(\.\d+)+", banner)
    flavour = "openmpi" if "Open" in banner else "intelmpi" if "Intel" in banner else "mpich"
    parts = [
        f"torch{version('torch')}",
        f"python{sys.version_info.major}.{sys.version_info.minor}",
        f"{flavour}{number[0] if number else ''}",
        platform.machine(),
        "nccl" if _cuda_home() else "cpu",
    ]
    return "-".join(parts + ["quick"] * quick)


def check() -> str:
    """Sum over two ranks on this machine."""
    environment = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMP_NUM_THREADS": "1",
    }
    command = ["mpirun", "-np", "2", sys.executable, "-m", "hpcdl.engines.horovod_check"]
    output = _run("the two-rank check", command, environment, timeout=_CHECK_TIMEOUT_SECONDS)
    if not (verdict := re.search(r"^Horovod .* works on 2 ranks.*", output, re.MULTILINE)):
        raise HpcdlError(
            "the two-rank check started separate processes. Put the mpirun of the MPI that "
            "Horovod was built for first in PATH, or run `hpcdl setup horovod --rebuild`."
        )
    return verdict[0]


def _build(folder: Path, *, quick: bool) -> Path:
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    _require(compiler[0], "load a compiler that knows C++20, such as GCC 11 or later")
    _require("mpicxx", "load your site's MPI module (Debian: libopenmpi-dev)")
    _require("cmake", "load a CMake module, or run `pip install cmake`")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="hpcdl-horovod-") as name:
        scratch = Path(name)
        environment = _build_environment(_compiler_wrapper(scratch, compiler, quick=quick))
        alone = ["--no-deps", "--no-build-isolation"]  # an isolated build would not see torch
        download = [*_PIP, "download", *alone, "--no-binary", "horovod", "-d", name, HOROVOD]
        _run("downloading Horovod", download, environment)
        with tarfile.open(next(scratch.glob("horovod-*.tar.gz"))) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(scratch / "source")
        (source,) = (scratch / "source").iterdir()
        if not _cuda_home():
            _hide_cuda(source)
        note(f"Building {HOROVOD} for torch {torch.__version__}. This takes some minutes.")
        build = [*_PIP, "wheel", "--no-cache-dir", *alone, "-w", name, str(source)]
        _run("building Horovod", build, environment, log=folder / "build.log")
        (built,) = scratch.glob("horovod-*.whl")
        with replacing(folder / built.name) as aside:
            shutil.copyfile(built, aside)
    return folder / built.name


def _compiler_wrapper(scratch: Path, compiler: Sequence[str], *, quick: bool) -> Path:
    """torch needs C++20. Horovod asks for C++14, and strips -std= from CXXFLAGS."""
    wrapper = scratch / "cxx20"
    flags = "-std=c++20 -g0 -w" + " -O1" * quick
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(compiler)} "$@" {flags}\n')
    wrapper.chmod(0o755)
    return wrapper


def _build_environment(compiler: Path) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2
    jobs = max(1, min(cores, 8, psutil.virtual_memory().available // _BYTES_PER_COMPILER))
    environment = {
        "CXX": str(compiler),
        "MAKEFLAGS": os.environ.get("MAKEFLAGS", f"-j{jobs}"),
        "HOROVOD_WITH_PYTORCH": "1",
        "HOROVOD_WITH_MPI": "1",
        "HOROVOD_WITHOUT_GLOO": "1",  # its rendezvous server has no authentication
        "HOROVOD_WITHOUT_TENSORFLOW": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
    }
    if cuda_home := _cuda_home():
        environment |= {"HOROVOD_GPU_OPERATIONS": "NCCL", "HOROVOD_CUDA_HOME": str(cuda_home)}
        environment |= _torchs_nccl(compiler.parent)
    return environment


def _cuda_home() -> Path | None:
    nvcc = shutil.which("nvcc") or shutil.which(f"{os.environ.get('CUDA_HOME', '')}/bin/nvcc")
    return Path(nvcc).resolve().parent.parent if nvcc and torch.version.cuda else None


def _torchs_nccl(scratch: Path) -> dict[str, str]:
    """Link to the NCCL that came with torch, unless the user has named another."""
    nccl = Path(torch.__file__).parent.parent / "nvidia" / "nccl"
    library = next(nccl.glob("lib/libnccl.so.*"), None)
    if not library or any(name.startswith("HOROVOD_NCCL_") for name in os.environ):
        return {}
    (scratch / "libnccl.so").symlink_to(library)  # the wheel has only the numbered name
    return {
        "HOROVOD_NCCL_INCLUDE": str(nccl / "include"),
        "HOROVOD_NCCL_LIB": str(scratch),
        "HOROVOD_NCCL_LINK": "SHARED",
    }


def _hide_cuda(source: Path) -> None:
    if torch.version.cuda:
        warn("there is no nvcc, so Horovod is built for the CPU only. Load a CUDA module for GPUs.")
        script = source / "cmake" / "Modules" / "FindPytorch.cmake"
        script.write_text(script.read_text().replace("torch.version.cuda is not None", "False"))


def _require(program: str, fix: str) -> None:
    if not shutil.which(program):
        raise HpcdlError(f"Horovod needs {program}, which is not in PATH: {fix}.")


def _run(
    task: str,
    command: Sequence[str],
    environment: Mapping[str, str] | None = None,
    *,
    timeout: float | None = None,
    log: Path | None = None,
) -> str:
    try:
        done = subprocess.run(
            command,
            env={**os.environ, **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise HpcdlError(f"{task} did not end in {timeout} s: {shlex.join(command)}") from None
    if log:
        log.write_text(done.stdout, encoding="utf-8")
    if done.returncode:
        tail = "\n".join(done.stdout.splitlines()[-15:])
        where = f" The whole output is in {log}." if log else ""
        raise HpcdlError(f"{task} failed.{where} It ended with:\n{tail}")
    return done.stdout
