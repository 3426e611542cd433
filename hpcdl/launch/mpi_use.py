"""Whether a user's command may need mpirun, as far as its Python source shows.

Starting a command under mpirun for nothing costs little, and the opposite mistake makes each
rank train alone. So only code that can be read to its end is cleared.
"""

import ast
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

from msgspec import Struct

MAX_FILES = 200
MAX_FILE_BYTES = 2 << 20

# A module, a backend or strategy that is chosen by name, or one of mpirun's variables.
_NAMES_MPI = re.compile(
    r"(?i:(\w+:)?mpi|(lib)?mpi\.so.*|libmpi|(horovod|mpi4py)([._]\w+)*)"
    r"|(OMPI_COMM_WORLD|PMIX?|MPI)_[A-Z_]*(RANK|SIZE)\w*"
)
# Too large to read, and content with torchrun's variables.
_KNOWN_LIBRARIES = frozenset(
    """accelerate cv2 datasets h5py hpcdl lightning matplotlib numpy pandas peft PIL pyarrow rich
    safetensors scipy sklearn tensorboard timm tokenizers torch torchaudio torchmetrics torchvision
    tqdm transformers wandb yaml""".split()  # noqa: SIM905
)
# With these, the code that will run is not all in the imports.
_RUNS_OTHER_CODE = frozenset(
    """ctypes cffi hydra importlib pkgutil runpy site subprocess""".split()  # noqa: SIM905
)
_CALLS_OTHER_CODE = re.compile(
    r"__import__|exec|eval|os\.(system|popen|exec\w+|(posix_)?spawn\w+|chdir)|sys\.path"
)


class _MayNeedMpi(Exception):
    pass


class _Source(Struct, frozen=True):
    text: bytes
    folder: Path | None  # that relative imports count from
    is_installed: bool = False  # a library's plug-in loaders and helpers are no cause for doubt


def code_of(command: Sequence[str]) -> tuple[str, str]:
    """All of a command that `may_need_mpirun` goes by."""
    words = (part for word in command[1:] for part in word.split("="))
    return ("", "") if any(map(_NAMES_MPI.fullmatch, words)) else python_target(command)


def may_need_mpirun(command: Sequence[str], cwd: Path, python_path: str = "") -> bool:
    kind, target = code_of(command)
    first = (cwd / target).resolve().parent if kind == "file" else cwd
    reader = _Reader([first, *(cwd / part for part in python_path.split(os.pathsep) if part)])
    try:
        if kind == "file":
            reader.add_file(cwd / target, is_installed=False)
        elif kind == "-c":
            reader.unread.append(_Source(os.fsencode(target), None))
        elif kind == "-m" and (reader.is_local(target) or target.partition(".")[0] == "hpcdl"):
            reader.add_module(target, ["__main__"])
        else:
            return True
        reader.read_all()
    except (_MayNeedMpi, OSError, SyntaxError, ValueError, ImportError, RecursionError):
        return True
    return False


def imports_horovod(script: Path) -> bool:
    """In the file itself. By lines, so that it may be for another version of Python."""
    try:
        with script.open("rb") as file:
            return bool(re.search(rb"(?m)^\s*(import|from)\s+horovod", file.read(MAX_FILE_BYTES)))
    except OSError:
        return False


def python_target(command: Sequence[str]) -> tuple[str, str]:
    """`file`, `-m` or `-c`, and what it names. Both are empty for any other program."""
    if command[0].endswith(".py"):
        return "file", command[0]
    if re.fullmatch(r"python[\d.]*", Path(command[0]).name):
        words = iter(command[1:])
        for word in words:
            if word in ("-m", "-c"):
                return word, next(words, "")
            if not word.startswith("-"):
                return "file", word
            if not re.fullmatch(r"-[uOBsEIq]+", word):
                break
    return "", ""


class _Reader:
    def __init__(self, folders: Sequence[Path]) -> None:
        self.unread: list[_Source] = []
        self._folders = [str(folder) for folder in folders]
        self._seen: set[Path] = set()

    def is_local(self, module: str) -> bool:
        return PathFinder.find_spec(module.partition(".")[0], self._folders) is not None

    def add_file(self, path: Path, *, is_installed: bool) -> None:
        if path not in self._seen:
            self._seen.add(path)
            if len(self._seen) > MAX_FILES or not path.is_file():
                raise _MayNeedMpi
            if path.stat().st_size > MAX_FILE_BYTES:
                raise _MayNeedMpi
            self.unread.append(_Source(path.read_bytes(), path.parent, is_installed))

    def add_module(self, module: str, members: Sequence[str], *, in_library: bool = False) -> None:
        top, *rest = module.split(".")
        if _NAMES_MPI.fullmatch(top) or (top in _RUNS_OTHER_CODE and not in_library):
            raise _MayNeedMpi
        spec = PathFinder.find_spec(top, self._folders)
        if spec is None or spec.origin is None:  # a plain folder gives way to a package
            if top in sys.stdlib_module_names or top in _KNOWN_LIBRARIES:
                return
            spec = (find_spec(top) if top != "__main__" else None) or spec
        if spec:
            self._add_below(spec, rest, members)
        elif not in_library:  # the job may find it where we cannot
            raise _MayNeedMpi

    def _add_below(self, spec: ModuleSpec, names: Sequence[str], members: Sequence[str]) -> None:
        """A module, the packages on the way to it, and those of `members` that are modules."""
        if spec.origin:
            path = Path(spec.origin)
            is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
            if path.suffix == ".py":
                self.add_file(path, is_installed=is_installed)
            elif not is_installed or b"libmpi" in path.read_bytes():
                raise _MayNeedMpi
        self._add_from(list(spec.submodule_search_locations or []), names, members)

    def _add_from(self, folders: list[str], names: Sequence[str], members: Sequence[str]) -> None:
        if not names and "*" in members:
            members = [path.stem for folder in folders for path in Path(folder).glob("*.py")]
        for name in names[:1] or members:
            if spec := PathFinder.find_spec(name, folders):
                self._add_below(spec, names[1:], members if names else [])

    def read_all(self) -> None:
        while self.unread:
            source = self.unread.pop()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(source.text)
            for node in ast.walk(tree):
                self._follow(node, source)
                for name in _names_in(node):
                    if _NAMES_MPI.fullmatch(name):
                        raise _MayNeedMpi
                if not source.is_installed and _CALLS_OTHER_CODE.fullmatch(_dotted(node)):
                    raise _MayNeedMpi

    def _follow(self, node: ast.AST, source: _Source) -> None:
        if isinstance(node, ast.Import):
            for alias in node.names:
                self.add_module(alias.name, [], in_library=source.is_installed)
        elif isinstance(node, ast.ImportFrom):
            members = [alias.name for alias in node.names]
            if not node.level:
                called = (f"{node.module}.{member}" for member in members)
                if not source.is_installed and any(map(_CALLS_OTHER_CODE.fullmatch, called)):
                    raise _MayNeedMpi
                self.add_module(node.module or "", members, in_library=source.is_installed)
            elif source.folder:
                folder = source.folder.joinpath(*[".."] * (node.level - 1)).resolve()
                self._add_from(
                    [str(folder)], node.module.split(".") if node.module else [], members
                )


def _names_in(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Constant(value=str(text)) | ast.Attribute(attr=text):
            yield text
        case ast.alias(name=name):
            yield from name.split(".")
        case ast.ImportFrom(module=str(module)):
            yield from module.split(".")


def _dotted(node: ast.AST) -> str:
    match node:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=ast.Name(id=owner), attr=name):
            return f"{owner}.{name}"
    return ""
