"""`python -m hpcdl.launch.node.enter FILE`: the far end of `hpcdl shell`.

The file holds an Entrance, since variables may be secrets. It is removed once it is read.
"""

import json
import os
import signal
import sys
from pathlib import Path

import msgspec

from hpcdl.base.errors import HpcdlError, reported_errors


class Entrance(msgspec.Struct, kw_only=True):
    """How to start a command as the first rank of a node was started."""

    host: str
    login: str
    scheduler: str  # whose job it is
    job: dict[str, str]  # the variables by which that scheduler knows the job
    cwd: str
    environment: dict[str, str]
    command: list[str]  # its beginning, for a container


def main(file: str) -> None:
    entrance = msgspec.convert(json.loads(Path(file).read_bytes()), Entrance)
    Path(file).unlink()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    environment = {**os.environ, **entrance.environment, "PWD": entrance.cwd}
    try:
        os.chdir(entrance.cwd)
        os.execvpe(entrance.command[0], entrance.command, environment)
    except OSError as error:
        raise HpcdlError(f"cannot run {entrance.command[0]!r} in the job: {error}.") from None


if __name__ == "__main__":
    with reported_errors():
        main(sys.argv[1])
