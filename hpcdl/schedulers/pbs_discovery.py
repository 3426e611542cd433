"""Questioning a live PBS: its server, queues and nodes."""

import re
from collections import defaultdict
from typing import Any

from hpcdl.schedulers.base import output_of
from hpcdl.schedulers.node_kinds import Machine, node_keys
from hpcdl.schedulers.pbs_replies import Record, records

_MIB = {"": 2**-20, "k": 2**-10, "m": 1, "g": 2**10, "t": 2**20, "p": 2**30}


def discover_dialect() -> dict[str, Any]:
    return dialect_keys(output_of(["qstat", "-Bf"]))


def discover() -> dict[str, Any]:
    nodes = output_of(["pbsnodes", "-av"], tolerating=["Server has no node list"])
    return profile_keys(output_of(["qstat", "-Bf"]), output_of(["qstat", "-Qf"]), nodes)


def dialect_keys(server_text: str) -> dict[str, Any]:
    """Spare jobs are needed unless the server is known to take a job from a node."""
    switches = {name for name, value in _server(server_text).items() if value == "True"}
    admits_nodes = "acl_host_enable" not in switches or "acl_host_moms_enable" in switches
    return {"spare_jobs": 0} if "flatuid" in switches and admits_nodes else {}


def profile_keys(server_text: str, queues_text: str, nodes_text: str) -> dict[str, Any]:
    queues = records(queues_text)
    routes_away = any("@" in queue.get("route_destinations", "") for queue in queues.values())
    return {
        **dialect_keys(server_text),
        "default_queue": _server(server_text).get("default_queue"),
        "queues": {
            name: {
                "max_time": queue.get("resources_max.walltime"),
                "max_nodes": int(queue.get("resources_max.nodect", 0)) or None,
                "min_nodes": int(queue.get("resources_min.nodect", 0)) or 1,
            }
            for name, queue in queues.items()
        },
        "nodes": {} if routes_away else node_keys(_machines(records(nodes_text), queues)),
    }


def _server(text: str) -> Record:
    return next(iter(records(text).values()), {})


def _machines(vnodes: dict[str, Record], queues: dict[str, Record]) -> list[Machine]:
    """A host may be cut into several vnodes, such as one for each socket."""
    hosts = defaultdict(list)
    for name, vnode in vnodes.items():
        hosts[vnode.get("resources_available.host", name)].append(vnode)
    tied = {vnode["queue"] for vnode in vnodes.values() if "queue" in vnode}
    return [
        Machine(
            cores=sum(_count(part, "ncpus") for part in parts) or None,
            gpus=sum(_count(part, "ngpus") for part in parts),
            memory_mib=int(sum(_mib(part) for part in parts)) or None,
            queues=tuple(
                name
                for name, queue in queues.items()
                if any(_serves(part, name, queue, tied) for part in parts)
            ),
        )
        for parts in hosts.values()
    ]


def _serves(vnode: Record, name: str, queue: Record, tied: set[str]) -> bool:
    if queue.get("queue_type") != "Execution":
        return False
    if "queue" in vnode or name in tied:
        return vnode.get("queue") == name
    # Sites also steer a queue by a resource that it adds to each chunk, such as Qlist.
    for key, wanted in queue.items():
        if key.startswith("default_chunk.") and wanted[:1].isalpha() and wanted != "False":
            offered = vnode.get(key.replace("default_chunk", "resources_available"), "")
            if wanted not in offered.split(","):
                return False
    return True


def _count(vnode: Record, resource: str) -> int:
    text = vnode.get(f"resources_available.{resource}", "")
    return int(text) if text.isdigit() else 0  # "@other" is counted at that other vnode


def _mib(vnode: Record) -> float:
    size = re.fullmatch(r"(\d+)([kmgtp]?)b", vnode.get("resources_available.mem", "").lower())
    return int(size[1]) * _MIB[size[2]] if size else 0
