"""Questioning a live LSF: which relative it is, and its queues and hosts."""

import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hpcdl.base.units import format_mib
from hpcdl.schedulers.base import SchedulerError, call, output_of
from hpcdl.schedulers.node_kinds import Machine, node_keys

_MIB = {"K": 2**-10, "M": 1, "G": 2**10, "T": 2**20}
_SIZE = r"([\d.]+) ?([KMGT])"


class Replies(NamedTuple):
    queues: str  # bqueues -l
    hosts: str  # bhosts -w
    hardware: str = ""  # lshosts -w
    groups: str = ""  # bmgroup -w -r
    gpus: str = ""  # lshosts -w -gpu
    parameters: str = ""  # bparams


def discover_dialect() -> dict[str, Any]:
    reply, settings = call(["bjobs", "-V"]), ""  # volclava's bsub -V prints nothing to a pipe
    with suppress(OSError):
        settings = Path(os.environ.get("LSF_ENVDIR", "/etc"), "lsf.conf").read_text("latin-1")
    return dialect_keys(reply.stdout + reply.stderr, settings)


def discover() -> dict[str, Any]:
    dialect = discover_dialect()
    is_ibm = not dialect
    found = profile_keys(
        Replies(
            queues=output_of(["bqueues", "-l"]),
            hosts=output_of(["bhosts", "-w", *["-X"] * is_ibm]),  # -X unfolds condensed groups
            hardware=_if_it_works("lshosts", "-w"),
            groups=_if_it_works("bmgroup", "-w", "-r"),
            gpus=_if_it_works("lshosts", "-w", "-gpu") if is_ibm else "",
            parameters=_if_it_works("bparams", "-a" if is_ibm else "-l"),
        )
    )
    for key, value in dialect.items():
        found[key] = found[key] | value if key in found else value
    return found


def dialect_keys(version: str, lsf_conf: str) -> dict[str, Any]:
    """Nothing for IBM's. The others take bare numbers for sizes, and have no -gpu."""
    if not re.search("(open|volc)lava", version, re.IGNORECASE):
        return {}
    memory = {"request": '-R "rusage[mem={size}]"', "unit": "1M"}
    if "volclava" in version.lower():  # OpenLava's -M is in other units than its rusage
        unit = re.search(r"(?mi)^\s*LSF_UNIT_FOR_LIMITS\s*=\s*\"?([MGT])", lsf_conf)
        memory["request"] += " -M {total}"
        memory["unit"] = f"1{unit[1].upper() if unit else 'M'}"
    return {"dialect": "lava", "memory": memory, "gpus": {"request": "", "typed_request": ""}}


def profile_keys(replies: Replies) -> dict[str, Any]:
    words = re.split(r"(?m)^QUEUE: (\S+)", replies.queues)
    queues = dict(zip(words[1::2], words[2::2], strict=True))
    defaults = [name for name, text in queues.items() if "default queue" in text]
    found: dict[str, Any] = {
        "default_queue": defaults[0] if len(defaults) == 1 else None,
        "queues": {
            name: {"default_memory": _default_memory(text)} for name, text in queues.items()
        },
    }
    # Such queues reach hosts that are not listed: another cluster's, or a cloud's.
    if not re.search(r"(?m)^(SEND_JOBS_TO|RC_HOSTS)", replies.queues):
        found["nodes"] = node_keys(_machines(replies, queues))
    if re.search(r"RESOURCE_RESERVE_PER_(TASK|SLOT) = [Yy]", replies.parameters):
        found |= {"memory": {"scope": "slot"}, "gpus": {"scope": "slot"}}
    return found


def _machines(replies: Replies, queues: dict[str, str]) -> list[Machine]:
    hosts = {row[0]: row for row in _rows(replies.hosts, "HOST_NAME", 4)}
    hosts.pop("lost_and_found", None)
    hardware = {row[0]: row for row in _rows(replies.hardware, "HOST_NAME", 6)}
    groups = {row[0]: row[1:] for row in _rows(replies.groups, "GROUP_NAME", 2)}
    members = {name: _members(text, groups, set(hosts)) for name, text in queues.items()}
    gpus = _gpus_by_host(replies.gpus)
    machines = []
    for name, (_, status, _, slots, *_) in hosts.items():
        if slots == "0":
            continue
        is_heard = status not in ("unavail", "unreach")  # else its size is a placeholder
        ncpus, maxmem = hardware[name][4:6] if name in hardware else ("", "")
        cores = next((int(text) for text in (slots, ncpus) if text.isdigit()), None)
        machines.append(
            Machine(
                cores=cores if is_heard else None,
                gpus=gpus[name] if is_heard and gpus and gpus.keys() <= hosts.keys() else None,
                memory_mib=_mib(maxmem),
                queues=tuple(queue for queue in queues if name in members[queue]),
            )
        )
    return machines


def _members(queue: str, groups: dict[str, list[str]], hosts: set[str]) -> set[str]:
    """The hosts of a queue; all of them if its list holds a word that is not understood."""
    line = re.search(r"(?m)^HOSTS:(.*)", queue)
    names = [re.sub(r"/?(\+\d*)?$", "", word) for word in (line[1] if line else "all").split()]
    members = {host for name in names for host in groups.get(name, [name])}
    return members if members <= hosts else hosts


def _gpus_by_host(listing: str) -> Counter[str]:
    """A line for each GPU, of which only a host's first has its name."""
    counts: Counter[str] = Counter()
    host = ""
    for name in re.findall(r"(?m)^(\S*) +\d+ +\S", listing):
        host = name or host
        counts[host] += 1
    return counts


def _default_memory(queue: str) -> str | None:
    defaults = queue.partition("DEFAULT LIMITS:")[2].partition("MAXIMUM LIMITS:")[0]
    if not (table := re.search(r"(?m)^(.*)MEMLIMIT.*\n(.*)", defaults)):
        return None
    sizes, column = re.findall(_SIZE, table[2]), len(table[1].split())
    mib = _mib("".join(sizes[column])) if column < len(sizes) else None
    return format_mib(mib) if mib else None


def _mib(text: str) -> int | None:
    size = re.fullmatch(_SIZE, text)
    return int(float(size[1]) * _MIB[size[2]]) if size else None


def _rows(table: str, heading: str, columns: int) -> list[list[str]]:
    lines = table.partition(heading)[2].splitlines()[1:]
    return [row for line in lines if len(row := line.split()) >= columns]


def _if_it_works(*command: str) -> str:
    with suppress(SchedulerError):
        return output_of(command)
    return ""
