"""One shared connection for each host, made with the system's ssh."""

import os
import re
import signal
import stat
import subprocess
import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from subprocess import DEVNULL

from hpcdl.base.errors import HpcdlError, InputError
from hpcdl.remote import places

EXIT_NO_LINK = 255  # as ssh's own
_IDLE_TIME = "8h"
_LONGEST_SOCKET_PATH = 85  # macOS allows 103 bytes, and ssh adds 17 while it binds
# These suit the user's own logins.
_NO_EXTRAS = ("RemoteCommand=none", "ClearAllForwardings=yes", "PermitLocalCommand=no")


class LinkError(HpcdlError):
    """The host was not reached, or the connection ended early."""

    exit_code = EXIT_NO_LINK


class Connection:
    """It is the user's own if ~/.ssh/config gives this host a ControlPath."""

    def __init__(self, host: str, *, is_polling: bool = False) -> None:
        """Polling first tries the socket that it last used, to save asking ssh for its settings."""
        if host.startswith("-") or not re.fullmatch(r"[^\s\0]+", host):
            raise InputError(f"--remote cannot be {host!r}. Put ssh's options in ~/.ssh/config.")
        self.host, self.socket = host, ""
        with suppress(OSError, ValueError):
            date, socket = os.fsdecode(self._note.read_bytes()).split("\n")
            self.socket = socket if is_polling and date == _date_of_config() else ""
        self.socket = self.socket or self._find_socket()

    @property
    def _note(self) -> Path:
        return places.state_file("sockets", self.host)

    @cached_property
    def _settings(self) -> dict[str, str]:
        return _settings_for(self.host)

    def _find_socket(self) -> str:
        names = ("hostname", "user", "port", "proxyjump", "proxycommand")
        own = places.state_file("ssh", *map(self._settings.get, names))
        socket = self._settings.get("controlpath") or str(_short_enough(own))
        places.keep(self._note, os.fsencode(f"{_date_of_config()}\n{socket}"))
        return socket

    def session(self, command: str, *, terminal: bool = False) -> list[str]:
        """The words that run `command` over the open connection, or fail at once."""
        options = _options("ControlMaster=no", "ProxyCommand=false", *_NO_EXTRAS)
        manner = ["-tt", "-q"] if terminal else ["-T"]
        return ["ssh", "-S", self.socket, *options, *manner, "--", self.host, command]

    def control(self, *words: str) -> subprocess.CompletedProcess[str]:
        """`ssh -O`, without the configuration's own forwardings."""
        command = ["ssh", "-F", os.devnull, "-S", self.socket, "-O", *words, "--", self.host]
        return subprocess.run(command, stdin=DEVNULL, capture_output=True, text=True)

    def is_open(self) -> bool:
        return self.control("check").returncode == 0

    def open(self, *, may_prompt: bool = True) -> None:
        self.socket = self._find_socket()
        with places.one_at_a_time(places.state_file("ssh", "lock", self.socket)):
            if not self.is_open():
                self._authenticate(may_prompt and _has_someone_to_ask())

    def _authenticate(self, is_attended: bool) -> None:
        options = ["ControlMaster=auto", *_NO_EXTRAS]
        if self._settings.get("controlpersist", "no") == "no":
            options.append(f"ControlPersist={_IDLE_TIME}")
        if self._settings.get("serveraliveinterval", "0") == "0":
            options.append("ServerAliveInterval=15")  # so that it ends after the laptop has slept
        if self._settings.get("connecttimeout", "none") == "none":
            options.append("ConnectTimeout=30")
        environment = dict(os.environ)
        if not is_attended:  # a jump host's ssh does not inherit BatchMode
            options.append("BatchMode=yes")
            environment["SSH_ASKPASS_REQUIRE"] = "never"
        with subprocess.Popen(
            ["ssh", "-S", self.socket, *_options(*options), "-f", "-N", "--", self.host],
            stdin=DEVNULL,
            stdout=DEVNULL,
            env=environment,
            start_new_session=not is_attended,
            preexec_fn=_outlive_the_terminal,
        ) as process:
            try:
                if process.wait() == 0:
                    return
            finally:
                process.terminate()
        fix = f"Check that `ssh {self.host}` works."
        if not is_attended:
            fix += (
                " With no terminal, hpcdl asks for no password or code: "
                f"run `hpcdl --remote {self.host} status` in one first."
            )
        raise LinkError(f"cannot connect to {self.host}. {fix}")


def _outlive_the_terminal() -> None:
    """Else Ctrl-C in the first command would end a jump host's ssh, and with it the connection."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


def _has_someone_to_ask() -> bool:
    """Not under cron or `watch`, which would send the user's phone a request each time."""
    return sys.stderr.isatty() or os.environ.get("SSH_ASKPASS_REQUIRE") in ("force", "prefer")


def _options(*settings: str) -> list[str]:
    return [f"-o{setting}" for setting in settings]


def _date_of_config() -> str:
    with suppress(OSError):
        return str(os.stat(os.path.expanduser("~/.ssh/config")).st_mtime_ns)
    return ""


def _settings_for(host: str) -> dict[str, str]:
    try:
        done = subprocess.run(["ssh", "-GT", "--", host], stdin=DEVNULL, capture_output=True)
    except FileNotFoundError:
        raise InputError("--remote needs `ssh`. Install OpenSSH's client.") from None
    if done.returncode:
        raise InputError(f"ssh refuses {host!r}: {os.fsdecode(done.stderr).strip()}")
    lines = os.fsdecode(done.stdout).splitlines()
    return {name: value for name, _, value in (line.partition(" ") for line in lines)}


def _short_enough(socket: Path) -> Path:
    """And free of what ssh would expand."""
    if len(str(socket)) <= _LONGEST_SOCKET_PATH and re.fullmatch(r"[\w./-]+", str(socket), re.A):
        return socket
    folder = Path(f"/tmp/hpcdl-ssh-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    entry = folder.lstat()
    if entry.st_uid != os.getuid() or entry.st_mode & 0o077 or not stat.S_ISDIR(entry.st_mode):
        raise HpcdlError(f"{folder} is not yours alone. Set XDG_STATE_HOME to a short path.")
    return folder / places.state_file("ssh", socket).name
