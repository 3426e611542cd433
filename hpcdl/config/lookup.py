"""Finding the files that a flag or another file names."""

from pathlib import Path

from hpcdl.base.bundled import bundled
from hpcdl.base.errors import InputError, suggest
from hpcdl.base.paths import absolute


def locate(name: str, beside: Path | None = None) -> Path | None:
    """`name` from the working directory, as Caffe does, then from the folder of file `beside`."""
    try:
        path = Path(name).expanduser()
        tried = [path] if beside is None else [path, beside.parent / path]
        return next((absolute(item) for item in tried if item.exists()), None)
    except (OSError, RuntimeError):  # too long a name; ~nobody
        return None


def find_solver(name: str) -> Path:
    """A solver file, or a bundled one by its file name or its net's name."""
    offered: dict[str, Path] = {}
    for path in bundled("models").glob("*/*_solver.yaml"):
        offered |= {path.name: path, path.stem.removesuffix("_solver"): path}
    return _find(name, None, offered, "solver")


def find_model(name: str, beside: Path | None = None) -> Path:
    """A net file, or a bundled one: `lenet`, `lenet_deploy`, `lenet.prototxt`."""
    offered: dict[str, Path] = {}
    for path in bundled("models").glob("*/*.prototxt"):
        offered |= {path.name: path, path.stem: path}
    # So that a copied model's solver, with its `net: lenet`, reads the copy that the user edits.
    if beside and name in offered and (copy := beside.parent / f"{name}.prototxt").is_file():
        offered[name] = absolute(copy)
    return _find(name, beside, offered, "net")


def _find(name: str, beside: Path | None, offered: dict[str, Path], what: str) -> Path:
    for found in (locate(name), locate(name, beside and absolute(beside))):
        if found and not found.is_dir():  # a run or data folder may well be called `lenet`
            return found
    if name in offered:
        return offered[name]
    names = [choice for choice in offered if ("." in choice) == ("." in name)]
    hint = "Check the path." if "/" in name else suggest(name, names)
    where = f", nor beside {beside}," if beside else ""
    raise InputError(f"{what} '{name}' is not a file here{where} and is not bundled. {hint}")
