"""The GPUs that Univa and Altair Grid Engine grant by name, in SGE_HGR_<the complex>."""

import os
import re
from contextlib import suppress

from hpcdl.schedulers.base import SchedulerError, call

_PREFIX = "SGE_HGR_"
_OF_GPUS = re.compile(r"gpu|cuda|card|nvidia|tesla|rocm|accel|\b[avhp]100\b", re.IGNORECASE)
_NUMBERED = re.compile(r"(?:[A-Za-z_/]*[A-Za-z][_:-]?)?(\d{1,3})")  # 2, gpu2, /dev/nvidia2
_UUID = re.compile(r"(GPU|MIG)-[0-9a-f]{8}-\S+")


def granted(installed: int, request: str) -> list[str] | None:
    """Indices from 0, or UUIDs. Every consumable has such a variable, memory and licences too."""
    grants = {
        name.removeprefix(_PREFIX): list(dict.fromkeys(text.replace(",", " ").split()))
        for name, text in sorted(os.environ.items())
        if name.startswith(_PREFIX) and not name.startswith(f"{_PREFIX}TASK_")
    }
    requested = [name for name in re.findall(r"(\w+)=\{count\}", request) if name in grants]
    likely = [
        name
        for name, ids in grants.items()
        if _OF_GPUS.search(" ".join([name, *ids])) and "mem" not in name
    ]
    for name in requested or likely:
        ids = grants[name]
        if ids and all(map(_UUID.fullmatch, ids)):
            return ids
        if numbers := _numbers(ids):
            if len(numbers) == installed:  # all there are, or the others are fenced off
                return [str(index) for index in range(installed)]
            first = _first_number(name, numbers, installed)
            return [str(number - first) for number in numbers]
    return None


def _numbers(ids: list[str]) -> list[int]:
    found = [int(match[1]) for one in ids if (match := _NUMBERED.fullmatch(one))]
    return found if len(found) == len(ids) else []


def _first_number(complex_name: str, numbers: list[int], installed: int) -> int:
    """Some sites count from 1. The sign is that the host has an id which no card's index is."""
    if 0 in numbers or not installed:
        return 0
    with suppress(SchedulerError):
        host = call(["qconf", "-se", os.uname().nodename]).stdout.replace("\\\n", "")
        if listed := re.search(rf"\b{re.escape(complex_name)}=\d+\((.*?)\)", host):
            ids = re.sub(r"\[.*?\]", "", listed[1])  # each may have settings of its own
            numbers = [*numbers, *map(int, re.findall(r"\d+", ids))]
    return int(max(numbers) == installed and 0 not in numbers)
