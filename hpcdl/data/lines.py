"""Text files too large to hold: read as a stream, or by line number."""

import codecs
import gzip
import os
import weakref
import zlib
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from hpcdl.base.errors import InputError
from hpcdl.base.log import warn
from hpcdl.base.text import encoding_of
from hpcdl.data.scratch import derived_file
from hpcdl.rank.environment import heartbeat

MAX_LINE_BYTES = 16 << 20

_GZIP = b"\x1f\x8b"


def stream_lines(path: Path, what: str) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number; from any encoding, line end or gzip."""
    try:
        with _open(path, "rt", encoding=_encoding(path, str(path)), errors="replace") as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_BYTES), ""), 1):
                if len(line) == MAX_LINE_BYTES or "\0" in line:
                    raise _not_text(path, number)
                line = line.removeprefix("\ufeff")  # files joined by `cat` keep their BOMs
                if line.strip():
                    yield number, line.rstrip("\n")
    except FileNotFoundError:
        raise InputError(f"{what} {path} does not exist. Check the path.") from None
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {what} {path}: {reason}.") from None


class _Descriptor:
    """Closed once no thread holds it."""

    def __init__(self, path: Path) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


class LineFile:
    """The lines that are not blank, by number. Only their offsets are kept, 8 bytes each."""

    def __init__(self, path: Path, name: str) -> None:
        self.name = name
        with path.open("rb") as file:
            start = file.read(1 << 16)
        is_plain = not start.startswith(_GZIP) and (b"\n" in start or b"\r" not in start)
        self._encoding = _encoding(path, name) if is_plain else "utf-8"
        if not is_plain or self._encoding == "utf-16":
            original, self._encoding = path, "utf-8"
            path = derived_file(original, "utf-8", lambda copy: _write_plain(original, copy))
        self._path = path
        self._open: _Descriptor | None = None
        with path.open("rb") as file:
            self._offsets = self._index(file)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> str:
        start, stop = self._offsets[index : index + 2]
        file = self._open = self._open or _Descriptor(self._path)
        raw = os.pread(file.number, stop - start, start)
        return raw.decode(self._encoding, errors="replace").removeprefix("\ufeff").rstrip()

    def release(self) -> None:
        """Close the file until it is next read."""
        self._open = None

    def place(self, index: int) -> str:
        """`file:line`, for a message."""
        number, offset = 1, 0
        with self._path.open("rb") as file:
            while offset < self._offsets[index]:
                offset += len(file.readline())
                number += 1
        return f"{self.name}:{number}"

    def _index(self, file: IO[bytes]) -> "array[int]":
        offsets, offset = array("q"), 0
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
            if len(line) == MAX_LINE_BYTES:
                raise _not_text(self.name, number)
            if line.removeprefix(codecs.BOM_UTF8).strip():
                offsets.append(offset)
            offset += len(line)
            if number % 65536 == 0:
                heartbeat()
        offsets.append(offset)
        return offsets


def _open(path: Path, mode: str, **options: Any) -> Any:
    with path.open("rb") as file:
        opener = gzip.open if file.read(2) == _GZIP else open
    return opener(path, mode, **options)


def _encoding(path: Path, name: str) -> str:
    with _open(path, "rb") as file:

        def read(size: int) -> Any:
            heartbeat()
            return file.read(size)

        encoding = encoding_of(read)
    if encoding == "cp1252" and os.environ.get("RANK", "0") == "0":
        # One damaged byte makes a UTF-8 file look like this, and would garble all its accents.
        warn(f"{name} is not valid UTF-8, so it is read as cp1252. If that is wrong, fix the file.")
    return encoding


def _write_plain(original: Path, copy: Path) -> None:
    with copy.open("w", encoding="utf-8") as file:
        previous = 0
        for number, line in stream_lines(original, "data file"):
            file.write("\n" * (number - previous - 1) + line + "\n")  # keeps the line numbers
            previous = number
            heartbeat()


def _not_text(path: Path | str, number: int) -> InputError:
    return InputError(
        f"{path}:{number}: binary data, or a line over {MAX_LINE_BYTES >> 20} MiB. "
        "Is it the right file?"
    )
