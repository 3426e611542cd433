"""Copies on a node's own disk: staged parts, remote files, and outputs on their way out."""

import atexit
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from hpcdl.base.errors import InputError
from hpcdl.base.files import replacing
from hpcdl.base.log import note
from hpcdl.base.node_copies import NodeCopy, no_scratch, private_folder
from hpcdl.config import urls
from hpcdl.rank.environment import SCRATCH, heartbeat

_CHUNK_BYTES = 4 << 20
_SYNC_CHUNKS = 64


def scratch_folder() -> Path:
    root = os.environ.get(SCRATCH) or os.environ.get("TMPDIR") or tempfile.gettempdir()
    return private_folder(root)


def local_file(location: str, *, stage: bool = False) -> Path:
    """The file itself or, if it is remote or to be staged, this node's copy of it."""
    if urls.is_url(location):
        try:
            about = urls.remote(location, lambda system, path: system.info(path))
        except FileNotFoundError:
            raise InputError(f"{location} does not exist. Check the address.") from None
        version = [about.get(key) for key in ("size", "ETag", "modificationTime", "mtime")]
        return _shared_file(location, version, lambda copy: _download(location, about, copy))
    if not stage:
        return Path(location)

    def copy_here(copy: Path) -> None:
        note(f"staging {location} in {scratch_folder()}")
        with open(location, "rb") as original:
            _copy(original, copy)

    return derived_file(Path(location), "copy", copy_here)


def derived_file(original: Path, form: str, write: Callable[[Path], None]) -> Path:
    """`original` in another `form`, which `write` makes once a node."""
    status = original.stat()
    return _shared_file(str(original), [form, status.st_size, status.st_mtime_ns], write)


@contextmanager
def writing(location: str) -> Iterator[Path]:
    """Yield a path to write to. It becomes the file or URL `location` if the block succeeds."""
    with publishing(location) as path, replacing(path) as aside:
        yield aside


@contextmanager
def publishing(location: str) -> Iterator[Path]:
    """For a writer that renames by itself: the path, or for a URL one that is then uploaded."""
    if not urls.is_url(location):
        with suppress(OSError):  # the writer says what is wrong
            Path(location).parent.mkdir(parents=True, exist_ok=True)
        yield Path(location)
        return
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as folder:
        yield Path(folder, urls.name_of(location))
        upload(Path(folder, urls.name_of(location)), location)


def upload(file: Path, url: str) -> None:
    try:
        urls.remote(url, lambda system, path: system.put_file(str(file), path))
    except FileNotFoundError:
        raise InputError(f"cannot write {url}: no such bucket or folder. Create it.") from None


@contextmanager
def writing_folder(location: str, *, last: str = "") -> Iterator[Path]:
    """As `writing`, for a new folder. A URL has no renaming, so there `last` goes last."""
    if urls.names_in(location) or os.path.isfile(location):
        raise InputError(f"{location} already exists. Remove it, or choose another output.")
    if not urls.is_url(location):
        with replacing(Path(location)) as aside:
            aside.mkdir(parents=True)
            yield aside
        return
    try:
        with tempfile.TemporaryDirectory(dir=scratch_folder()) as name:
            folder = Path(name)
            yield folder
            files = (file for file in folder.rglob("*") if file.is_file())
            for file in sorted(files, key=lambda file: file == folder / last):
                upload(file, f"{location}/{file.relative_to(folder)}")
    except OSError as error:
        raise no_scratch(scratch_folder(), error) from error


def _shared_file(location: str, version: list[Any], write: Callable[[Path], None]) -> Path:
    """The first rank of a node to ask writes the file, and the last to exit removes it."""
    parent, name = scratch_folder(), urls.name_of(location)
    try:
        copy = NodeCopy(parent, [location, version], heartbeat)  # waiting is not a stall
        atexit.register(copy.release)
        copy.make(lambda folder: write(folder / name))
    except OSError as error:
        raise no_scratch(parent / name, error) from error
    return copy.folder / name


def _download(url: str, about: dict[str, Any], copy: Path) -> None:
    def fetch(system: Any, path: str) -> None:
        with urls.open_stream(system, path) as original:
            _copy(original, copy)
        if copy.stat().st_size < (about.get("size") or 0):
            raise ConnectionError(0, "the download was cut short")

    note(f"fetching {url}")
    urls.remote(url, fetch)


def _copy(original: IO[bytes], copy: Path) -> None:
    chunks = itertools.count(1)
    with copy.open("wb") as file:
        while chunk := original.read(_CHUNK_BYTES):
            try:
                file.write(chunk)
                if next(chunks) % _SYNC_CHUNKS == 0:  # one long sync would look like a stall
                    os.fsync(file.fileno())
            except OSError as error:  # not the server's fault, so not worth a retry
                raise no_scratch(copy, error) from error
            heartbeat()
