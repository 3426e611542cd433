"""What a submission sends: the request as the cluster must read it, and the project's files."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import to_builtins

from hpcdl.base.errors import InputError
from hpcdl.base.log import note
from hpcdl.base.project import project_file
from hpcdl.queueing.stage import files_to_stage, git_state, is_left_out
from hpcdl.remote import places, wire
from hpcdl.remote.named_paths import Named, made_relative, named_in
from hpcdl.runs.request import Request

_SITE_FOLDER = ".hpcdl"


class Needed(NamedTuple):
    """A path that is not sent, and so must be on the cluster already."""

    path: str
    complaint: str


class Parcel(NamedTuple):
    top: Path
    fields: dict[str, Any]
    files: dict[str, tuple[str, int]]  # by path from the top: the digest or `-> LINK`, and the mode
    needed: list[Needed]
    git: dict[str, Any] | None


def pack(request: Request, host: str) -> Parcel:
    top, here = places.project_top(), Path.cwd()
    fields = made_relative(to_builtins(request), top)
    roots = [_located(text) for text in fields.get("stage", [])] or [_default_root(top)]
    for root in roots:
        _check_root(root, top, host)
    named = [one for one in dict.fromkeys(named_in(fields)) if "\0" not in one.text]
    beside = [
        path
        for path in dict.fromkeys(_located(one.text) for one in named if not one.is_output)
        if _can_be_sent(path, top) and not here.is_relative_to(path)
        if not any(map(path.is_relative_to, roots))
    ]
    sites = [one / _SITE_FOLDER for one in (here, *here.parents) if one.is_relative_to(top)]
    try:
        paths = files_to_stage([*roots, *beside, *filter(Path.is_dir, sites)])
        files = dict(filter(None, (_entry(path, top, host) for path in paths)))
    except InputError as error:
        raise InputError(f"cannot send the project to {host}: {error}") from None
    except OSError as error:
        raise InputError(
            f"cannot send {error.filename}: {error.strerror}. List it in .gitignore."
        ) from None
    sent = {top / part for name in files for part in (Path(name), *Path(name).parents)}
    # The next submission changes the copy, so a job always runs from a frozen one.
    frozen = [path for path in (*roots, *beside) if path in sent or path == here]
    fields["stage"] = [os.path.relpath(path) for path in frozen] or ["."]
    needed = [] if fields.get("skip_checks") else [_needed(one, sent, top, host) for one in named]
    return Parcel(top, fields, files, list(filter(None, needed)), to_builtins(git_state(here)))


def _located(text: str) -> Path:
    return Path(os.path.normpath(Path.cwd() / text))


def _default_root(top: Path) -> Path:
    folder = file.parent.resolve() if (file := project_file()) else Path.cwd()
    return folder if folder.is_relative_to(top) else Path.cwd()


def _check_root(root: Path, top: Path, host: str) -> None:
    if places.is_home_or_above(root):
        raise InputError(
            f"this would send {root}, and so your whole home, to {host}. "
            "Submit from a project's folder, or name what to send with --stage."
        )
    if not root.is_relative_to(top):
        raise InputError(
            f"--stage {root} is outside the project, {top}, so it cannot be sent. "
            "Submit from a folder that holds both, or put an hpcdl.yaml in that."
        )


def _can_be_sent(path: Path, top: Path) -> bool:
    is_inside = path.is_relative_to(top) and os.path.exists(path)
    return is_inside and path.resolve().is_relative_to(top) and not is_left_out(path, top)


def _entry(path: Path, top: Path, host: str) -> tuple[str, tuple[str, int]] | None:
    name = str(path.relative_to(top))
    if not path.is_dir():
        return name, (wire.digest_of(path), path.stat().st_mode & 0o777)
    if path.resolve().is_relative_to(top):
        return name, (f"-> {os.path.relpath(path.resolve(), path.parent)}", 0)
    note(f"{name} is a link to a folder outside the project, and is not sent to {host}.")
    return None


def _needed(named: Named, sent: set[Path], top: Path, host: str) -> Needed | None:
    text, path, home = named.text, _located(named.text), Path.home()
    start = f"{named.flag} names {text}, which"
    if os.path.isabs(text):
        is_at_home = path.is_relative_to(home) and home != Path("/")
        fix = "Give its path there." + is_at_home * " Your shell has put the laptop's home for ~."
        if os.path.exists(path) and not named.is_output:
            return Needed(text, f"{start} is on this laptop and not on {host}. {fix}")
        complaint = f"{start} is in this laptop's home, and {host} has no {home}. {fix}"
        return Needed(str(home), complaint) if is_at_home else None
    if named.is_output or not os.path.exists(path) or Path.cwd().is_relative_to(path):
        return None
    is_linked = path.resolve() in sent and any(
        one in sent for one in path.parents if one.is_symlink()
    )
    if path in sent or is_linked or (path.is_dir() and not any(path.iterdir())):
        return None
    reason, fix = "it is outside the project", "Copy it there, and give that path."
    if (path / "pyvenv.cfg").exists() or (path.parent.parent / "pyvenv.cfg").exists():
        reason, fix = (
            "it is the laptop's environment",
            "Use the cluster's --venv, --conda or --module.",
        )
    elif path.resolve().is_relative_to(top):
        reason = "git ignores it, or it is a run's"
        fix += f" If it is small, `--stage . --stage {text}` sends it."
    return Needed(text, f"{start} is not on {host}, and is not sent: {reason}. {fix}")
