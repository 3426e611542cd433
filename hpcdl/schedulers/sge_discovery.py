"""Questioning a live Grid Engine: its complexes, parallel environments, queues and nodes."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

from hpcdl.base.errors import InputError
from hpcdl.base.units import parse_mib
from hpcdl.schedulers.base import call, output_of
from hpcdl.schedulers.node_kinds import Machine, node_keys

_SCOPES = {"YES": "slot", "JOB": "job", "HOST": "node"}
_RULES = {"$pe_slots": "one-node", "$fill_up": "fill-up", "$round_robin": "round-robin"}
_GPU_COMPLEXES = ("gpu", "gpus", "ngpus", "gpu_card", "cuda")
_MEMORY_COMPLEXES = ("rmem", "mem", "memory", "m_mem_free", "mem_free", "virtual_free", "h_vmem")


def discover() -> dict[str, Any]:
    rows = [line.split() for line in output_of(["qconf", "-sc"]).splitlines()]
    complexes = {row[0]: row for row in rows if len(row) >= 6 and not row[0].startswith("#")}
    charged = {name: _SCOPES[row[5]] for name, row in complexes.items() if row[5] in _SCOPES}
    gpu = next((name for name in _GPU_COMPLEXES if name in charged), None)
    memory = next((name for name in _MEMORY_COMPLEXES if name in charged), None)
    queues = {name: _settings("-sq", name) for name in _names("-sql")}

    found: dict[str, Any] = {
        "nodes": _node_shape(queues, gpu, memory),
        "queues": {
            name: {"max_time": queue["h_rt"]} if re.fullmatch(r"[\d:]+", queue["h_rt"]) else {}
            for name, queue in queues.items()
        },
        "memory": {
            "request": f"-l {memory or 'mem_free'}={{size}}",
            "scope": charged[memory] if memory else "node",
        },
        "gpus": {"request": "", "typed_request": ""},
    }
    if gpu:
        request = f"-l {gpu}={{count}}"
        found["gpus"] = {
            "request": request,
            "typed_request": f"{request} -l gpu_type={{type}}" if "gpu_type" in complexes else "",
            "scope": charged[gpu],
            # Grid Engine books INT consumables as floating point too.
            "fractional": charged[gpu] == "slot" and complexes[gpu][2] in ("INT", "DOUBLE"),
        }
    exclusive = [name for name, row in complexes.items() if row[3] == "EXCL"]
    found["exclusive_request"] = f"-l {exclusive[0]}=true" if exclusive else ""
    projects = {queue["projects"] for queue in queues.values()}
    if len(projects) == 1 and re.fullmatch(r"[\w.-]+", only := projects.pop()) and only != "NONE":
        found["project"] = only
    return found


def _node_shape(
    queues: dict[str, dict[str, str]], gpu: str | None, memory: str | None
) -> dict[str, Any]:
    # qhost shows what is free; only a host's own record has its capacity.
    records = call(["qconf", "-se", ",".join(_names("-sel"))]).stdout
    instances = output_of(["qstat", "-f", "-xml"])
    return {
        "parallel_environments": _parallel_environments(queues),
        **node_keys(machines(records, instances, gpu, memory)),
    }


def machines(records: str, instances: str, gpu: str | None, memory: str | None) -> list[Machine]:
    """From `qconf -se HOSTS` and `qstat -f -xml`. A host that is in no queue runs nothing."""
    pattern = r"(?ms)^hostname\s+([^.\s]+).*?^complex_values\s+([^\n]*)"
    capacities = {
        host: dict(re.findall(r"(\w+)=([\w.]+)", values))
        for host, values in re.findall(pattern, records.replace("\\\n", ""))
    }
    slots: dict[str, dict[str, int]] = defaultdict(dict)
    pattern = r"(?s)<name>([^@<]+)@([^.<]+).*?<slots_total>(\d+)"
    for queue, host, total in re.findall(pattern, instances):
        if int(total):
            slots[host][queue] = int(total)
    # Otherwise a queue, or a load sensor, has the count.
    hosts_count_gpus = any(gpu in capacity for capacity in capacities.values())
    found = []
    for host, by_queue in slots.items():
        capacity = capacities.get(host, {})
        size = capacity.get(memory or "", "")
        most = max(by_queue.values())
        found.append(
            Machine(
                cores=min(most, int(capacity.get("slots", most))) or None,
                gpus=int(float(capacity.get(gpu or "", 0))) if hosts_count_gpus else None,
                memory_mib=_mib(size),
                queues=tuple(sorted(by_queue)),
            )
        )
    return found


def _mib(size: str) -> int | None:
    with suppress(InputError):  # a bare number of bytes, or INFINITY
        return parse_mib(size, "qconf -se")
    return None


def _parallel_environments(queues: dict[str, dict[str, str]]) -> dict[str, str | int]:
    """Those that a queue offers, the most widely offered first."""
    offered = Counter(
        name for queue in queues.values() for name in re.split(r"[\s,\[\]]+", queue["pe_list"])
    )
    rules: dict[str, str | int] = {}
    for name in sorted(set(_names("-spl")) & set(offered), key=lambda pe: (-offered[pe], pe)):
        settings = _settings("-sp", name)
        rule = settings["allocation_rule"]
        # Without control_slaves, qrsh -inherit cannot reach the other hosts.
        if rule == "$pe_slots" or settings["control_slaves"] == "TRUE":
            rules[name] = int(rule) if rule.isdigit() else _RULES[rule]
    return rules


def _names(option: str) -> list[str]:
    reply = call(["qconf", option])  # an empty list is an error to qconf
    return [] if reply.returncode else reply.stdout.split()


def _settings(option: str, name: str) -> dict[str, str]:
    text = output_of(["qconf", option, name]).replace("\\\n", "")
    return dict(re.findall(r"(?m)^(\S+)[ \t]+(.*?)\s*$", text))
