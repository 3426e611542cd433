"""The `hpcdl` command's first lines, before any other package is imported."""

import atexit
import os
import sys
from contextlib import suppress

from hpcdl.base.errors import EXIT_INTERRUPTED, reported_errors
from hpcdl.base.own_python import prefer_own_packages
from hpcdl.cli import COMMANDS
from hpcdl.remote import route

# These may be ranks themselves, and a rank's packages are the user's to choose.
_COMPUTING = {"train", "test", "time", "features", "classify", "inspect", "convert", "doctor"}


def main() -> None:
    arguments = sys.argv[1:]
    ours = arguments.index("--") if "--" in arguments else len(arguments)
    if "--debug" in arguments[:ours]:  # accepted anywhere, and passed on to the ranks
        arguments.remove("--debug")
        os.environ["HPCDL_DEBUG"] = "1"
    try:
        with reported_errors():
            if arguments[:1] == ["--remote-call"]:
                _serve(arguments[1])
            else:
                _route(*route.take_flag(arguments))
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)


def _route(flag: str | None, arguments: list[str]) -> None:
    if _COMPUTING.isdisjoint(arguments[:1]):
        prefer_own_packages()
    host = route.host_for(flag, arguments) if arguments and arguments[0] in COMMANDS else None
    if host and route.runs_there(arguments):
        from hpcdl.remote.call import forward

        status = forward(host, arguments)
        _exit_at_once(status)
        sys.exit(status)
    _run_here(arguments, host)


def _run_here(arguments: list[str], host: str | None = None) -> None:
    from hpcdl.cli import app

    try:
        app.run(arguments, host)
    except SystemExit as end:
        if not end.code and arguments[:1] in (["status"], ["submit"]):
            atexit.register(_exit_at_once)
        raise


def _serve(text: str) -> None:
    """On the cluster, for a laptop."""
    from hpcdl.remote import serving

    header = serving.greet(text)
    if header["task"] == "command":
        serving.follow_command(header)
        sys.argv[1:] = header["arguments"]
        _route("", sys.argv[1:])
    else:
        prefer_own_packages()
        from hpcdl.cli.remote_tasks import perform

        perform(header)


def _exit_at_once(status: int = 0) -> None:
    """Python takes a tenth of these commands' time to take itself apart, and nothing needs that."""
    with suppress(OSError):  # which Python goes on to report
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


if __name__ == "__main__":
    main()
