"""The text of this file is run by the job's own Python, as `python -c TEXT KIND TARGET`.

It finds the first import that is sure to fail, runs none of them, and prints it as JSON.
"""

from __future__ import annotations

import sys

if __name__ == "__main__":
    _has_first_folder = sys.path[:1] == [""]
    del sys.path[:_has_first_folder]  # the user's folder may shadow the standard library

import ast
import json
import os
import re
import time
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec

MOST_SECONDS, MOST_FILE_BYTES = 0.5, 1 << 20
MARK = "hpcdl-import-check "  # a .pth file may print too

# After any of these, more may be importable than is now.
_CHANGES_IMPORTS = re.compile(
    rb"sys\.(path|modules|meta_path)|from sys import|addsitedir|__path__|\bpip\b.{0,20}install|"
    rb"rootutils|autoroot|git_root|import_hook|install_import|chdir|os\.exec|pyximport|mock"
)


class _Done(Exception):
    """With what is missing, or nothing if no more can be told."""


class _Reader:
    def __init__(self, folders: list[str]) -> None:
        self._folders = [os.path.realpath(folder) + os.sep for folder in folders]
        self._seen: set[str] = set()
        self._give_up = time.monotonic() + MOST_SECONDS

    def read(self, file: str, package: str, *, is_main: bool = False) -> None:
        if file in self._seen or not file.endswith(".py"):
            return
        self._seen.add(file)
        with open(file, "rb") as source:
            text = source.read(MOST_FILE_BYTES + 1)
        if len(text) > MOST_FILE_BYTES or time.monotonic() > self._give_up:
            raise _Done
        change = _CHANGES_IMPORTS.search(text)
        last_sure_line = text.count(b"\n", 0, change.start()) + 1 if change else len(text) + 1
        for node in _sure_imports(ast.parse(text).body, is_main):
            if node.lineno >= last_sure_line:
                break
            for name, members in _named(node, package):
                self.follow(name, members, f"{file}:{node.lineno}")
        if change:
            raise _Done

    def follow(self, name: str, members: list[str], place: str) -> ModuleSpec | None:
        """Of a library, only the top is looked for: it may make its parts in any way."""
        top, *parts = name.split(".")
        if top == "hpcdl" or top in sys.modules:  # the job supplies the first
            return None
        spec = find_spec(top)
        while spec and self._is_local(spec):
            folders = spec.submodule_search_locations
            self.read(spec.origin or "", spec.name if folders else spec.name.rpartition(".")[0])
            if not parts:
                for member in members if folders else ():
                    if _part(spec, member):
                        self.follow(f"{name}.{member}", [], place)
                return spec
            if not folders:
                return None
            top, spec = f"{spec.name}.{parts[0]}", _part(spec, parts.pop(0))
        if not spec:
            raise _Done({"module": top, "place": place, "python": sys.executable})
        return None

    def _is_local(self, spec: ModuleSpec) -> bool:
        places = list(spec.submodule_search_locations or [spec.origin or ""])
        paths = [os.path.realpath(place) for place in places if os.path.exists(place)]
        is_below = all(path.startswith(tuple(self._folders)) for path in paths)
        return bool(paths) and is_below and not re.search(r"-packages/|/lib/python", paths[0])


def _part(package: ModuleSpec, name: str) -> ModuleSpec | None:
    """By its last name alone, since for a dotted one Python wants the parent imported."""
    if spec := PathFinder.find_spec(name, list(package.submodule_search_locations or ())):
        folders = spec.submodule_search_locations
        spec.submodule_search_locations = folders and list(getattr(folders, "_path", folders))
        spec.name = f"{package.name}.{name}"
    return spec


def _sure_imports(body: list[ast.stmt], is_main: bool) -> Iterator[ast.Import | ast.ImportFrom]:
    """Not those in a function, a `try`, a `with` or an `if`, nor any after a way out."""
    for node in body:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            yield node
        elif isinstance(node, ast.If) and "'__main__'" in ast.dump(node.test):
            is_equal = isinstance(node.test, ast.Compare) and isinstance(node.test.ops[0], ast.Eq)
            yield from _sure_imports(node.body if is_main and is_equal else [], is_main)
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            continue
        elif re.search(r"'(_?exit|SystemExit|quit)'", ast.dump(node)):
            return


def _named(node: ast.Import | ast.ImportFrom, package: str) -> list[tuple[str, list[str]]]:
    if isinstance(node, ast.Import):
        return [(alias.name, []) for alias in node.names]
    above = package.split(".")[: len(package.split(".")) + 1 - node.level] if node.level else []
    if node.level and not (package and above):
        return []
    return [(".".join(filter(None, [*above, node.module])), [alias.name for alias in node.names])]


def _alike(name: str) -> str | None:
    import difflib
    import pkgutil

    names = [*sys.builtin_module_names, *(module.name for module in pkgutil.iter_modules())]
    close = difflib.get_close_matches(name, names, n=2, cutoff=0.78)
    standard = getattr(sys, "stdlib_module_names", ())  # of two, a library is the likelier
    return min(close, key=lambda one: one in standard, default=None)


def main(kind: str, target: str, has_first_folder: bool) -> None:
    first = os.path.dirname(os.path.realpath(target)) if kind == "file" else os.getcwd()
    import difflib  # noqa: F401 (before the user's folder can shadow them)
    import pkgutil  # noqa: F401

    sys.path[:0] = [first] * has_first_folder
    reader = _Reader([first, os.getcwd(), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    try:
        if kind == "file":
            reader.read(target, "", is_main=True)
        elif (
            spec := reader.follow(target, [], f"-m {target}")
        ) and spec.submodule_search_locations:
            reader.follow(f"{target}.__main__", [], f"-m {target}")
    except _Done as done:
        for missing in done.args:
            print(MARK + json.dumps({**missing, "alike": _alike(missing["module"])}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], _has_first_folder)
