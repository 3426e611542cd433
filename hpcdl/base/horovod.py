"""What the installed Horovod can do, read from its files: importing it would load torch."""

import json
import mmap
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from hpcdl.base.mpi import find_mpirun

# "host": it takes GPU tensors, but sums them in the host's memory.
GpuSupport = Literal["nccl", "host", "none"]


def horovod_problem() -> str | None:
    """Why Horovod cannot be used here, or None if it can."""
    horovod, torch = _package_folder("horovod"), _package_folder("torch")
    if horovod is None or torch is None:
        return "Horovod is not installed"
    try:
        built_for = json.loads((horovod / "metadata.json").read_text()).get("pytorch")
        version = (torch / "version.py").read_text()
    except (OSError, ValueError):
        built_for, version = None, ""
    if not built_for or not _torch_extension():
        return "Horovod was built without its torch extension"
    if repr(built_for) not in version.replace('"', "'"):
        return f"Horovod was built for torch {built_for}, which is not the one installed"
    return None if find_mpirun() else "there is no mpirun on PATH"


def horovod_gpu_support() -> GpuSupport:
    if (extension := _torch_extension()) is None or not extension.stat().st_size:
        return "none"
    with extension.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
        if all(code.find(library) < 0 for library in (b"libc10_cuda.so", b"libc10_hip.so")):
            return "none"
        return "nccl" if code.find(b"ncclAllReduce") >= 0 else "host"


def _torch_extension() -> Path | None:
    horovod = _package_folder("horovod")
    return next(horovod.glob("torch/mpi_lib*.so"), None) if horovod else None


def _package_folder(name: str) -> Path | None:
    spec = find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None
