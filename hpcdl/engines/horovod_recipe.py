"""What Horovod's last release needs in order to compile with today's torch, GCC and CUDA."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import torch

from hpcdl.base.errors import HpcdlError
from hpcdl.base.mpi import Mpi

HOROVOD = "horovod==0.28.1"

# GCC 13's headers no longer bring these in by the way.
_MISSING_INCLUDES = "-include cstdint -include stdexcept -include string"
_FLATBUFFERS_SPAN = "third_party/flatbuffers/include/flatbuffers/stl_emulation.h"
_WHERE_NVCC_LOOKS = "NAMES cuda_runtime.h HINTS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES}"


def cuda_home() -> Path | None:
    """The toolkit to build with. None if there is none, or torch could not use it."""
    nvcc = shutil.which("nvcc") or shutil.which(f"{os.environ.get('CUDA_HOME', '')}/bin/nvcc")
    if not (nvcc and torch.version.cuda):
        return None
    # It may be a script that runs the real one.
    plan = subprocess.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True)
    found = re.search(rb"(?m)^#\$ _HERE_=(.+)", plan.stderr)
    return (Path(os.fsdecode(found[1])) if found else Path(nvcc).resolve().parent).parent


def patch_source(source: Path, *, cuda: bool, quick: bool) -> None:
    """Its CMake files set these themselves, whatever the environment says."""
    edits = [
        ("CMakeLists.txt", "CXX_STANDARD 14", "CXX_STANDARD 20"),
        ("horovod/torch/CMakeLists.txt", "CXX_STANDARD 14", "CXX_STANDARD 20"),
        ("CMakeLists.txt", '"-O3" CMAKE_CXX_', f'"-O{1 if quick else 3}" CMAKE_CXX_'),
        ("CMakeLists.txt", '"${CMAKE_CXX_FLAGS_RELWITHDEBINFO}"', '"-O2 -DNDEBUG"'),  # no -g
        # GCC 14 refuses an assignment to it, even in a template that is never used.
        (_FLATBUFFERS_SPAN, "const size_type count_;", "size_type count_;"),
    ]
    if cuda:
        edits += [
            ("horovod/common/ops/cuda/CMakeLists.txt", "CUDA_STANDARD 11", "CUDA_STANDARD 17"),
            # conda's headers are not beside its nvcc.
            ("cmake/upstream/FindCUDAToolkit.cmake", "NAMES cuda_runtime.h", _WHERE_NVCC_LOOKS),
            # A driver always installs the numbered name, and only sometimes the plain one.
            ("horovod/torch/cuda_util.cc", 'dlopen("libcuda.so"', 'dlopen("libcuda.so.1"'),
        ]
        if nccl := _torchs_nccl():  # its wheel has only the numbered name
            edits += [("cmake/Modules/FindNCCL.cmake", 'LIBNAME "nccl"', f'LIBNAME "{nccl.name}"')]
    else:  # a toolkit that happens to be here may refuse this compiler
        edits += [
            ("CMakeLists.txt", "enable_language(CUDA)", ""),
            ("cmake/Modules/FindPytorch.cmake", "torch.version.cuda is not None", "False"),
        ]
    for name, old, new in edits:
        if old not in (text := (source / name).read_text(encoding="utf-8")):
            raise HpcdlError(f"{name} is not that of {HOROVOD}: it has no {old!r}.")
        (source / name).write_text(text.replace(old, new), encoding="utf-8")


def build_environment(mpi: Mpi, cuda: Path | None) -> dict[str, str]:
    environment = {
        "CXX": os.environ.get("CXX") or "g++",  # CMake prefers c++, which a module may not have
        "CXXFLAGS": f"{os.environ.get('CXXFLAGS', '')} -w {_MISSING_INCLUDES}",
        "HOROVOD_WITH_PYTORCH": "1",
        "HOROVOD_WITH_MPI": "1",
        "HOROVOD_WITHOUT_GLOO": "1",  # its rendezvous server has no authentication
        "HOROVOD_WITHOUT_TENSORFLOW": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        "MPI_HOME": str(mpi.launcher.parent.parent),  # the MPI that will start the ranks
    }
    if cuda is None:
        return environment | {"HOROVOD_WITHOUT_NVTX": "1"}
    environment |= {"CUDA_HOME": str(cuda), "HOROVOD_CUDA_HOME": str(cuda)}
    if nccl := _torchs_nccl():
        environment |= {"HOROVOD_NCCL_HOME": str(nccl.parent.parent), "HOROVOD_NCCL_LINK": "SHARED"}
    return environment | {"HOROVOD_GPU_OPERATIONS": "NCCL"}


def _torchs_nccl() -> Path | None:
    """The library that came with torch, unless the user has named another."""
    if any(name.startswith("HOROVOD_NCCL_") for name in os.environ):
        return None
    return next(Path(torch.__file__).parent.parent.glob("nvidia/nccl/lib/libnccl.so.*"), None)
