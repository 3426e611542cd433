"""Which MPI is here."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Literal

from msgspec import Struct

from hpcdl.base.errors import HpcdlError

Flavour = Literal["openmpi", "intelmpi", "mpich"]


class Mpi(Struct, frozen=True):
    launcher: Path
    flavour: Flavour
    version: str
    uses_prrte: bool = False  # Open MPI 5's run-time, which renamed the launcher's settings


def find_mpirun() -> str | None:
    """One installed beside Python comes first: pip's and conda's MPI packages put it there."""
    return shutil.which("mpirun", path=Path(sys.executable).parent) or shutil.which("mpirun")


def identify_mpi(mpirun: str) -> Mpi:
    launcher = Path(mpirun).absolute()
    # Intel's mpirun is a script around this. It needs it on PATH, and may add a second hostfile.
    hydra = launcher.with_name("mpiexec.hydra")
    if launcher.with_name("hydra_bstrap_proxy").exists() and hydra.exists():
        launcher = hydra
    try:
        reply = subprocess.run(
            [launcher, "--version"], stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )
    except OSError as error:
        raise HpcdlError(f"cannot run {launcher}: {error.strerror}.") from None
    if reply.returncode:
        said = " ".join(f"{reply.stderr} {reply.stdout}".split())[:300]
        raise HpcdlError(f"`{launcher} --version` fails: {said}. Load that MPI's module.")
    return mpi_from_banner(launcher, reply.stdout + reply.stderr)


def mpi_from_banner(launcher: Path, banner: str) -> Mpi:
    title = " ".join(banner.strip().splitlines()[:2])  # MPICH goes on to list its compilers
    version = found[0] if (found := re.search(r"\d+(\.\d+)+", title)) else ""
    if re.search(r"Open MPI|OpenRTE|Spectrum MPI", title):
        uses_prrte = "Spectrum" not in title and int(version.partition(".")[0] or 0) >= 5
        return Mpi(launcher, "openmpi", version, uses_prrte)
    return Mpi(launcher, "intelmpi" if "Intel" in title else "mpich", version)
