"""Settling the engine, once, without importing torch."""

import json
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from hpcdl.base.errors import InputError, suggest
from hpcdl.rank.environment import ENGINES


def find_mpirun() -> str | None:
    """One installed beside Python comes first: pip's and conda's MPI packages put it there."""
    return shutil.which("mpirun", path=Path(sys.executable).parent) or shutil.which("mpirun")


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
    if not built_for or not any(horovod.glob("torch/mpi_lib*.so")):
        return "Horovod was built without its torch extension"
    if repr(built_for) not in version.replace('"', "'"):
        return f"Horovod was built for torch {built_for}, which is not the one installed"
    return None if find_mpirun() else "there is no mpirun on PATH"


def settle_engine(choice: str, script: Path | None = None, *, other_python: bool = False) -> str:
    """`script` is the user's, if one is run; `other_python` if it has an environment of its own.

    Ranks under mpirun get torchrun's variables as well, so `horovod` also suits a DDP script.
    """
    if choice not in ENGINES:
        raise InputError(f"--engine cannot be {choice!r}. {suggest(choice, ENGINES)}")
    if choice == "torch":
        return choice
    imports_horovod = script is not None and _imports_horovod(script)
    if choice == "auto" and not imports_horovod:
        return "torch" if other_python or horovod_problem() else "horovod"
    if not other_python and (problem := horovod_problem()) and not (script and find_mpirun()):
        raise InputError(
            f"the horovod engine cannot be used: {problem}. "
            "Run `hpcdl setup horovod`, or choose --engine torch."
        )
    return "horovod"


def _imports_horovod(script: Path) -> bool:
    try:
        with script.open("rb") as file:
            lines = (line.split()[:2] for line in file.read(1 << 20).splitlines())
    except OSError:
        return False
    return any(
        len(words) == 2 and words[0] in (b"import", b"from") and words[1].startswith(b"horovod")
        for words in lines
    )


def _package_folder(name: str) -> Path | None:
    spec = find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None
