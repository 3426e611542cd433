"""A scheduler's list of nodes -> the `nodes` keys of a site profile."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from hpcdl.base.units import format_mib


class Machine(NamedTuple):
    """None is what the scheduler does not know, as of a node that is down."""

    cores: int | None
    gpus: int | None
    memory_mib: int | None
    queues: tuple[str, ...] = ()


def node_kinds(machines: Sequence[Machine]) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for machine in machines:  # like nodes differ by a few megabytes
        gib = machine.memory_mib and machine.memory_mib // 1024
        groups[machine._replace(memory_mib=gib)].append(machine.memory_mib or 0)
    return [
        {
            "count": len(sizes),
            "cores": kind.cores,
            "gpus": kind.gpus,
            "memory": format_mib(min(sizes)) if min(sizes) else None,
            "queues": list(kind.queues),
        }
        for kind, sizes in groups.items()
    ]


def node_keys(machines: Sequence[Machine]) -> dict[str, Any]:
    """One shape if that tells the whole story, and otherwise each kind."""
    kinds = node_kinds(machines)
    if len(kinds) < 2:
        return {key: value for kind in kinds for key, value in kind.items() if key != "queues"}
    cores, gpus = ({kind[key] for kind in kinds} for key in ("cores", "gpus"))
    return {
        "count": len(machines),
        "cores": cores.pop() if len(cores) == 1 else None,
        "gpus": None if None in gpus else max(gpus),
        "kinds": kinds,
    }
