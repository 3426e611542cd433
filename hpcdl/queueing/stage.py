"""Freezing the user's code at submission, so that later edits do not change the job."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from hpcdl.base.errors import HpcdlError, InputError
from hpcdl.base.paths import absolute, working_folder
from hpcdl.base.text import read_text
from hpcdl.runs.directory import RunDir
from hpcdl.runs.record import GitState

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MAX_STAGE_BYTES = 100 << 20
MAX_STAGE_FILES = 20_000
_NEVER_STAGED = (".git", "__pycache__")
MARKS_OF_NO_CODE = ("pyvenv.cfg", "conda-meta", "run.json", "sweep.json")


class Stage(Struct, frozen=True):
    base: Path  # the folder that becomes stage/
    cwd: Path  # the folder whose copy the job starts in
    roots: list[Path]
    files: list[Path]

    def frozen(self, path: Path, run: RunDir) -> Path:
        return run.stage / path.relative_to(self.base)

    def redirect(self, word: str, run: RunDir) -> str:
        """A path in a command, as it must be written to mean the same from the frozen folder."""
        flag, text = split_flag(word)
        if not text.startswith(("/", "../")):
            return word
        path = _located(text)
        if path in self.files:
            return flag + str(self.frozen(path, run))
        return flag + str(path) if text.startswith("../") else word

    def copy(self, run: RunDir, command: list[str]) -> None:
        """Into a stage/ that may hold earlier code, and what jobs wrote beside it."""
        from hpcdl.queueing.stage_folder import Source, update_stage

        sources = {
            file.relative_to(self.base): (
                Source(absolute(file.parent / file.readlink()), is_link=True)
                if file.is_dir()  # a link to a folder
                else Source(file)
            )
            for file in self.files
        }
        # Data that the command names is usually ignored by git: link it rather than lose it.
        folders = {parent for name in sources for parent in name.parents}
        for path in self._named_below(command):
            name = self.cwd.relative_to(self.base) / path.relative_to(working_folder())
            if name not in folders and sources.keys().isdisjoint([name, *name.parents]):
                sources[name] = Source(path, is_link=True)
        try:
            update_stage(run, {str(name): source for name, source in sources.items()})
            self.frozen(self.cwd, run).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise HpcdlError(
                f"cannot stage {error.filename or run.stage}: {error.strerror}. "
                "Check the permissions, the free space and your quota."
            ) from None

    @staticmethod
    def _named_below(command: list[str]) -> list[Path]:
        """What the command names inside the working folder, each folder before its files."""
        texts = [text for _, text in map(split_flag, command) if not os.path.isabs(text)]
        paths = {_located(text) for text in texts if os.path.exists(text)}
        return sorted(path for path in paths if working_folder() in path.parents)


def files_to_stage(roots: list[Path]) -> list[Path]:
    files, size = {}, 0
    for root in roots:
        if not root.exists():
            raise InputError(f"--stage {root} does not exist. Check the path.")
        for file in _walk(root, _rules_above(root)) if root.is_dir() else [root]:
            files[file] = file.stat().st_size
            size += files[file]
            if size > MAX_STAGE_BYTES or len(files) > MAX_STAGE_FILES:
                raise InputError(
                    f"--stage {root} is over the limit of {MAX_STAGE_BYTES >> 20} MiB and "
                    f"{MAX_STAGE_FILES} files; the largest so far is "
                    f"{max(files, key=files.__getitem__)}. List data in .gitignore, or stage less."
                )
    return list(files)


def is_left_out(path: Path, top: Path) -> bool:
    """Whether `--stage TOP` would pass over it."""
    rules = _rules_above(top)
    for step in reversed([one for one in (path, *path.parents) if top in one.parents]):
        rules = rules + _rules_in(step.parent)
        is_no_code = any((step / mark).exists() for mark in MARKS_OF_NO_CODE)
        if is_no_code or step.name in _NEVER_STAGED or _is_ignored(step, rules):
            return True
    return False


def plan_stage(paths: list[str], command: list[str]) -> Stage:
    roots, cwd = [_located(Path(path).expanduser()) for path in paths], working_folder()
    files = files_to_stage(roots)
    scripts = [word for word in command[:3] if word.endswith((".py", ".sh"))]
    if any(not (cwd / word).exists() and (roots[0] / word).exists() for word in scripts):
        cwd = roots[0]
    folders = [root if root.is_dir() else root.parent for root in roots]
    if (
        len(folders) == 1
        and not folders[0].is_relative_to(cwd)
        and not cwd.is_relative_to(folders[0])
    ):
        cwd = folders[0]
    return Stage(Path(os.path.commonpath([cwd, *folders])), cwd, roots, files)


def git_state(folder: Path) -> GitState | None:
    if not any((parent / ".git").exists() for parent in (folder, *folder.parents)):
        return None
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        lines = subprocess.run(
            command, cwd=folder, capture_output=True, timeout=20
        ).stdout.splitlines()
    except (OSError, subprocess.TimeoutExpired):
        return None
    commits = [line.split()[-1].decode() for line in lines if line.startswith(b"# branch.oid ")]
    if not commits or commits[0] == "(initial)":
        return None
    return GitState(commits[0], dirty=any(not line.startswith(b"#") for line in lines))


def _located(path: str | Path) -> Path:
    """With no link followed: the frozen copy keeps the names that the code uses."""
    return Path(os.path.normpath(working_folder() / path))


def split_flag(word: str) -> tuple[str, str]:
    flag, equals, value = word.partition("=")
    return (flag + equals, value) if equals else ("", word)


_Rules = list[tuple[Path, "GitIgnoreSpec"]]


def _rules_in(folder: Path) -> _Rules:
    from pathspec import GitIgnoreSpec

    if not (file := folder / ".gitignore").is_file():
        return []
    return [(folder, GitIgnoreSpec.from_lines(read_text(file, ".gitignore").split("\n")))]


def _rules_above(root: Path) -> _Rules:
    """Those of the enclosing repository, unless they ignore the very folder that was named."""
    rules: _Rules = []
    for folder in (root, *root.parents):
        rules[:0] = _rules_in(folder) if folder != root else []
        if (folder / ".git").exists():
            return [] if _is_ignored(root, rules) else rules
    return []


def _is_ignored(path: Path, rules: _Rules) -> bool:
    slash = "/" if path.is_dir() else ""
    verdicts = [spec.check_file(f"{path.relative_to(top)}{slash}").include for top, spec in rules]
    return next((verdict for verdict in reversed(verdicts) if verdict is not None), False)


def _walk(folder: Path, rules: _Rules) -> Iterator[Path]:
    rules = rules + _rules_in(folder)
    for path in sorted(folder.iterdir()):
        if path.name in _NEVER_STAGED or _is_ignored(path, rules):
            continue
        if path.is_file() or (path.is_symlink() and path.is_dir()):
            yield path
        elif path.is_dir() and not any((path / mark).exists() for mark in MARKS_OF_NO_CODE):
            yield from _walk(path, rules)
