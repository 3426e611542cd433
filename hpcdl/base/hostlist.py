"""Lists of hosts with ranges in them, as schedulers print them and users write them."""

import re


def expand_node_list(text: str) -> list[str]:
    """`n1g[0010-0011],x,r[1-2]n[1,3]` -> every name, with its zero padding."""
    names = []
    for group in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        expanded = [""]
        for literal, ranges in re.findall(r"([^\[]+)|\[([^\]]*)\]", group):
            endings = [literal] if literal else _numbers(ranges)
            expanded = [start + ending for start in expanded for ending in endings]
        names += expanded
    return names


def _numbers(ranges: str) -> list[str]:
    numbers = []
    for item in ranges.split(","):
        first, _, last = item.partition("-")
        numbers += [str(n).zfill(len(first)) for n in range(int(first), int(last or first) + 1)]
    return numbers
