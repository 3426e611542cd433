"""Hostfiles, in the forms that people and schedulers write."""

import ipaddress
import re
from pathlib import Path

from hpcdl.base.errors import InputError
from hpcdl.base.text import read_text
from hpcdl.schedulers.base import Host, merge_hosts

MAX_HOSTFILE_BYTES = 16 << 20
MAX_SLOTS = 4096

# A name never starts with "-": ssh would read it as an option.
_LINE = re.compile(
    r"""(?:(?P<user>\w[\w.-]{0,63})@)?
        (?: (?P<ipv6>[0-9A-Fa-f]*(?::[0-9A-Fa-f]*){2,7})
          | \[(?P<bracketed>[0-9A-Fa-f:]{2,39})\]
          | (?P<name>\w[\w.-]{0,252})
        )
        (?: \s*:\s*(?P<colon>\d{1,9})
          | \s+slots\s*=\s*(?P<mpi>\d{1,9}) (?:\s+max[_-]slots\s*=\s*\d+)?
          | \s+(?P<sge>\d{1,9}) (?:\s+\S+@\S+ (?:\s+\S+)?)?
        )?""",
    re.VERBOSE | re.ASCII,
)


def read_hostfile(path: Path) -> list[Host]:
    hosts = []
    text = read_text(path, "hostfile", max_bytes=MAX_HOSTFILE_BYTES)
    for number, line in enumerate(text.split("\n"), 1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        if not (match := _LINE.fullmatch(entry)) or not _is_sound(match):
            raise InputError(
                f"{path}:{number}: cannot read {entry[:80]!r}. "
                "Write one host a line: HOST, HOST:SLOTS or [USER@]HOST slots=N."
            )
        slots = match["colon"] or match["mpi"] or match["sge"]
        if slots and not 1 <= int(slots) <= MAX_SLOTS:
            raise InputError(f"{path}:{number}: a host has 1 to {MAX_SLOTS} slots, not {slots}.")
        name = match["name"] or match["ipv6"] or match["bracketed"]
        hosts.append(Host(name, int(slots) if slots else None, user=match["user"]))
    if not hosts:
        raise InputError(f"{path} names no host. Write one a line.")
    return merge_hosts(hosts)


def _is_sound(line: re.Match[str]) -> bool:
    try:
        return bool(line["name"] or ipaddress.IPv6Address(line["ipv6"] or line["bracketed"]))
    except ValueError:
        return False
