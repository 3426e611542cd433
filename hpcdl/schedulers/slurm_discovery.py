"""Questioning a live Slurm: its partitions and nodes."""

import re
from typing import Any

from hpcdl.schedulers.base import output_of
from hpcdl.schedulers.node_kinds import Machine, node_kinds

_GPUS = r"gpu:(?:([^:,(]+):)?(\d+)"


def discover() -> dict[str, Any]:
    partitions = output_of(["sinfo", "-a", "-h", "-e", "-o", "%P|%l|%D|%c|%m|%G|%s"])
    return profile_keys(partitions, output_of(["scontrol", "-a", "-o", "show", "nodes"]))


def suggested_keys(found: dict[str, Any]) -> dict[str, Any]:
    """The partitions to name. Only `site init` chooses them: a site may route jobs by itself."""
    default = found["default_queue"]
    with_gpus = [name for name, queue in found["queues"].items() if queue["gpus"]]
    gpus = {"queue": default if default in with_gpus else with_gpus[0]} if with_gpus else {}
    return found | {"queue": default, "gpus": found["gpus"] | gpus}


def profile_keys(partitions: str, nodes: str) -> dict[str, Any]:
    queues: dict[str, dict[str, Any]] = {}
    default, types = None, set()
    for line in partitions.splitlines():
        if not (row := re.fullmatch(r"(.+)\|(.+)\|(\d+)\|(\d+)\+?\|(\d+)\+?\|(.*)\|(\d.*)", line)):
            continue
        name, limit, count, cores, memory, gres, job_size = row.groups()
        if name.endswith("*"):
            default = name = name[:-1]
        cards = re.findall(_GPUS, gres)
        types |= {kind for kind, _ in cards if kind}
        queue = queues.setdefault(name, {"max_nodes": 0, "cores": 0, "gpus": 0, "memory": 0})
        least, _, most = job_size.strip().partition("-")
        queue["min_nodes"] = max(1, int(least))
        queue["max_nodes"] += int(count)
        if (most or least).isdigit():
            queue["max_nodes"] = min(queue["max_nodes"], int(most or least))
        queue["cores"] = max(queue["cores"], int(cores))
        queue["gpus"] = max(queue["gpus"], sum(int(number) for _, number in cards))
        queue["memory"] = max(queue["memory"], int(memory))
        if limit[0].isdigit() and limit.strip("0:"):
            queue["max_time"] = limit if limit.count(":") == 2 else f"0:{limit}"
    for queue in queues.values():  # a partition may have no nodes, and RealMemory is 1 unless set
        queue["max_nodes"], queue["cores"] = queue["max_nodes"] or None, queue["cores"] or None
        queue["memory"] = f"{queue['memory']}M" if queue["memory"] > 1 else None
    machines = [_machine(line) for line in nodes.splitlines() if " Partitions=" in line]
    return {
        "default_queue": default,
        "queues": queues,
        "nodes": {"kinds": node_kinds(machines)},
        "gpus": {"types": sorted(types)},
    }


def _machine(line: str) -> Machine:
    node = dict(reversed(re.findall(r"(?:^| )(\w+)=(\S*)", line)))  # a Reason may hold anything
    spare = int(node.get("CoreSpecCount", 0)) * int(node.get("ThreadsPerCore", 1))
    memory = int(node.get("RealMemory", 0)) - int(node.get("MemSpecLimit", 0))
    return Machine(
        cores=int(node.get("CPUEfctv") or int(node.get("CPUTot", 0)) - spare) or None,
        gpus=sum(int(number) for _, number in re.findall(_GPUS, node.get("Gres", ""))),
        memory_mib=memory if memory > 1 else None,
        queues=tuple(node["Partitions"].split(",")),
    )
