"""Reading a user's text file, however it was saved."""

import codecs
from pathlib import Path

from hpcdl.base.errors import InputError

MAX_CONFIG_BYTES = 1 << 20
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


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
    is_wide = raw.startswith(UTF16_MARKS)
    text = raw.decode("utf-16", errors="replace") if is_wide else decoded(raw)
    if "\0" in text:
        raise InputError(f"{path} is a binary file, but a {what} is text. Is it the right file?")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decoded(raw: bytes) -> str:
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")  # what older Windows editors save
