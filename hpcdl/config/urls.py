"""Paths that may be fsspec URLs: resolving and listing them, with retries."""

import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from hpcdl.base.errors import HpcdlError, InputError
from hpcdl.base.log import warn
from hpcdl.base.paths import absolute

RETRY_WAITS_SECONDS = (0.5, 2.0, 8.0)

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_ONE_SLASH = re.compile(r"^(hdfs|viewfs):(?=/[^/])")  # as Hadoop prints its default file system
_SECRET = re.compile(
    r"://[^/\s@:]*:[^/\s@]+@"
    r"|^(s3a?|gs|gcs)://[^/\s@:]+:\S+@"  # a secret key may hold a slash
    r"|://[^\s?]*\?(\S*&)?[\w.-]*(token|sig|signature|secret|password|key|credential|delegation)=",
    re.IGNORECASE,
)

T = TypeVar("T")


def is_url(location: str) -> bool:
    return bool(_URL.match(location)) and not location.startswith("file:")


def refuse_credentials(text: str) -> None:
    """Refuse a URL that carries a secret, without repeating it."""
    if _SECRET.search(text):
        raise InputError(
            "a URL holds a password or a token, which would be saved in the job script and its "
            "logs. Take it out, and keep it in ~/.aws/credentials, ~/.config/fsspec/*.json or "
            "the environment."
        )


def resolve(location: str, folder: Path | None = None) -> str:
    """A URL, or an absolute path: tried from the working directory, then from `folder`."""
    refuse_credentials(location)
    location = _ONE_SLASH.sub(r"\g<0>//", location)
    if is_url(location):
        return location.rstrip("/")
    if location.startswith("file:"):
        location = unquote(re.sub(r"^file:(//)?", "", location))
    path = Path(os.path.expanduser(location))
    if folder is not None and not os.path.exists(path) and os.path.exists(folder / path):
        path = folder / path
    return str(absolute(path))


def name_of(location: str) -> str:
    return location.rstrip("/").rpartition("/")[2]


def parent_of(location: str) -> str:
    return location.rstrip("/").rpartition("/")[0]


def remote(url: str, action: Callable[[Any, str], T]) -> T:
    """`action(file system, path)`, tried again after a failure that may pass."""
    refuse_credentials(url)
    waits = list(RETRY_WAITS_SECONDS)
    while True:
        try:
            return action(*_file_system(url))
        except HpcdlError:
            raise
        except Exception as error:  # each back end has its own exceptions
            cause = _passing_cause(error, url)
            # Only the type: a back end's own message may repeat a signed URL.
            reason = getattr(cause, "strerror", None) or type(cause).__name__
            reason = f"status {cause.status}" if hasattr(cause, "status") else reason
            if not waits:
                raise HpcdlError(
                    f"cannot use {url}: {reason}. Check the address, the server and your "
                    "credentials."
                ) from error
            warn(f"{url}: {reason}; trying again in {waits[0]:g} s")
            time.sleep(waits.pop(0))


def exists(location: str) -> bool:
    if not is_url(location):
        return os.path.exists(location)
    try:
        remote(location, lambda system, path: system.info(path))
    except FileNotFoundError:
        return False
    return True


def names_in(location: str, *, markers: bool = False) -> list[str]:
    """A folder's sorted entries, less hidden ones and markers like _SUCCESS; none for a file."""
    try:
        names = remote(location, _remote_names) if is_url(location) else os.listdir(location)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise InputError(f"cannot read {location}: {error.strerror}.") from None
    return sorted({name for name in names if name and name[0] not in ("." if markers else "._")})


def open_stream(system: Any, path: str) -> Any:
    # Not every web server can send a range of bytes.
    return system.open(path, "rb", **({"block_size": 0} if is_url(path) else {}))


def read_start(location: str, max_bytes: int) -> bytes:
    if is_url(location):
        return remote(location, lambda system, path: _remote_start(system, path, max_bytes))
    with open(location, "rb") as file:
        return file.read(max_bytes)


def _remote_start(system: Any, path: str, max_bytes: int) -> bytes:
    with open_stream(system, path) as file:
        start = b""
        while len(start) < max_bytes and (more := file.read(max_bytes - len(start))):
            start += more
        return start


def _remote_names(system: Any, path: str) -> list[str]:
    if is_url(path):  # HTTP: listing a file would download it, to look for links
        if "html" not in system.info(path).get("mimetype", ""):
            return []
        path += "/"
    folder = path.strip("/")
    entries = (entry.strip("/") for entry in system.ls(path, detail=False))
    return [name_of(entry) for entry in entries if parent_of(entry) == folder]


def _file_system(url: str) -> tuple[Any, str]:
    import fsspec

    try:
        system, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError, OSError) as error:
        raise InputError(
            f"cannot open {url}: {str(error).rstrip('.')}. s3://, webhdfs:// and http:// need "
            "`pip install 'hpcdl[remote]'`; hdfs:// also needs Hadoop's client (HADOOP_HOME)."
        ) from None
    system.invalidate_cache()
    return system, path


def _passing_cause(error: Exception, url: str) -> BaseException:
    """What to report if another try may help. Raises if it cannot."""
    cause: BaseException = error
    if isinstance(error, FileNotFoundError):
        # Over HTTP any failure reads as "not found", a refused connection too.
        if error.__cause__ is None or not url.startswith("http"):
            raise error
        cause = error.__cause__
    status = getattr(cause, "status", None)
    if status in (404, 410) or isinstance(cause, FileNotFoundError):
        raise FileNotFoundError(url) from error
    if (
        status in (401, 403)
        or isinstance(cause, PermissionError)
        or "Credentials" in type(cause).__name__
    ):
        raise InputError(f"no permission for {url}. Check your credentials.") from None
    return cause
