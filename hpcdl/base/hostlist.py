"""Lists of hosts with ranges in them, as schedulers print them and users write them."""

import itertools
import math
import re

from hpcdl.base.errors import InputError

MAX_HOSTS = 1_000_000


def expand_node_list(text: str, what: str = "the host list", limit: int = MAX_HOSTS) -> list[str]:
    """`n1g[0010-0011],x,r[1-2]n[1,3]` -> every name, with its zero padding. It counts first."""
    groups = [
        re.findall(r"([^\[]+)|\[([^\]]*)\]", group)
        for group in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text)
    ]
    total = sum(
        math.prod(_count(ranges, what) for literal, ranges in parts if not literal)
        for parts in groups
    )
    if total > limit:
        raise InputError(f"{what} names more than {limit:,} hosts, the limit. Check its ranges.")
    names: list[str] = []
    for parts in groups:
        choices = [[literal] if literal else _numbers(ranges) for literal, ranges in parts]
        names += map("".join, itertools.product(*choices))
    return names


def _count(ranges: str, what: str) -> int:
    sizes = [int(last) - int(first) + 1 for first, last in _spans(ranges)]
    if min(sizes) < 1:
        raise InputError(f"{what} has a range that runs backwards: [{ranges}]. Write LOW-HIGH.")
    return sum(sizes)


def _numbers(ranges: str) -> list[str]:
    return [
        str(number).zfill(len(first))
        for first, last in _spans(ranges)
        for number in range(int(first), int(last) + 1)
    ]


def _spans(ranges: str) -> list[tuple[str, str]]:
    return [(item.partition("-")[0], item.rpartition("-")[2]) for item in ranges.split(",")]
