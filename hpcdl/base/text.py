"""Reading a user's text file, however it was saved."""

import io
import re
from collections.abc import Callable
from itertools import filterfalse, islice
from pathlib import Path
from typing import AnyStr

from hpcdl.base.errors import InputError

MAX_CONFIG_BYTES = 1 << 20

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
_BLOCK_BYTES, _SAMPLE_BLOCKS = 32 << 10, 8
_ANSI_CODE = r"\x1b\[[0-?]*[ -/]*[@-~]"
_FORMULA = "[\t\r\n]|\\s*[-=+@\uff1d\uff0b\uff0d\uff20]"


def read_text(path: Path, what: str, *, max_bytes: int = MAX_CONFIG_BYTES) -> str:
    """The file's text, without a BOM and with Unix line ends. `what` names it in errors."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except FileNotFoundError:
        raise InputError(f"{what} {path} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"cannot read {what} {path}: {error.strerror}.") from None
    if len(raw) > max_bytes:
        raise InputError(
            f"{path} is over {max_bytes >> 20} MiB, the limit for a {what}. Is it the right file?"
        )
    text = decoded(raw)
    if "\0" in text:
        raise InputError(f"{path} is a binary file, but a {what} is text. Is it the right file?")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decoded(raw: bytes) -> str:
    return raw.decode(encoding_of(io.BytesIO(raw).read), errors="replace")


def encoding_of(read: Callable[[int], bytes]) -> str:
    """The one codec for a whole file, from a sample of what is not ASCII in it."""
    blocks = filterfalse(bytes.isascii, iter(lambda: read(_BLOCK_BYTES), b""))
    if not (sample := b"".join(islice(blocks, _SAMPLE_BLOCKS))):
        return "utf-8"
    import chardet  # late: it takes about as long to load as all of `hpcdl status`

    found = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)
    return found["encoding"] or "utf-8"


def strip_ansi(text: AnyStr) -> AnyStr:
    """Without a terminal's colour and cursor codes."""
    if isinstance(text, bytes):
        return re.sub(_ANSI_CODE.encode(), b"", text)
    return re.sub(_ANSI_CODE, "", text)


def without_formula(cell: str) -> str:
    """For CSV: a spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if re.match(_FORMULA, cell) else cell
