"""How a node's GPUs are wired, from `nvidia-smi topo -m`."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hpcdl.base.errors import InputError
from hpcdl.base.text import strip_ansi
from hpcdl.launch.node.cpus import parse_cpu_list

MAX_GPUS = 128
_MAX_COMBINATIONS = 20_000
_PCIE_SCORES = {"PIX": 5, "PXB": 4, "PHB": 3, "NODE": 2, "SYS": 1, "SOC": 1}
_NVLINK_SCORE = 100
_PEER_TO_PEER_SCORE = _PCIE_SCORES["PXB"]  # no path through the CPU


@dataclass(frozen=True)
class Topology:
    links: list[list[str]]
    cpus: list[set[int]]  # those near each GPU

    def __len__(self) -> int:
        return len(self.links)

    def score(self, first: int, second: int) -> int:
        link = self.links[first][second]
        if link.startswith("NV"):
            return _NVLINK_SCORE + 10 * int(link[2:])
        return _PCIE_SCORES.get(link, 0)

    def islands(self) -> list[list[int]]:
        """Groups in which every pair has an NVLink of its own."""
        groups: list[list[int]] = []
        for gpu in range(len(self)):
            for group in groups:
                if all(self.score(gpu, other) >= _NVLINK_SCORE for other in group):
                    group.append(gpu)
                    break
            else:
                groups.append([gpu])
        return [group for group in groups if len(group) > 1]

    def pick(self, count: int, among: Iterable[int] | None = None) -> list[int]:
        """The best-connected GPUs, ordered so that neighbouring ranks have the best links."""
        gpus = list(range(len(self)) if among is None else among)
        if not 1 <= count <= len(gpus):
            raise InputError(f"cannot pick {count} GPUs of {len(gpus)}. Ask for 1 to {len(gpus)}.")
        candidates: Iterable[Sequence[int]] = itertools.combinations(gpus, count)
        if math.comb(len(gpus), count) > _MAX_COMBINATIONS:
            candidates = (self._chain(start, gpus, count) for start in gpus)
        best = max(candidates, key=self._quality)
        return self._chain(min(best), sorted(best), count)

    def pairs_without_peer_access(self, gpus: Sequence[int]) -> list[tuple[int, int]]:
        pairs = itertools.combinations(sorted(gpus), 2)
        return [pair for pair in pairs if self.score(*pair) < _PEER_TO_PEER_SCORE]

    def _quality(self, gpus: Sequence[int]) -> tuple[int, int, int]:
        scores = [self.score(*pair) for pair in itertools.combinations(gpus, 2)]
        sockets = {min(self.cpus[gpu], default=0) for gpu in gpus}
        return min(scores, default=0), sum(scores), -len(sockets)

    def _chain(self, start: int, gpus: Sequence[int], count: int) -> list[int]:
        chain = [start]
        while len(chain) < count:
            rest = (gpu for gpu in gpus if gpu not in chain)
            chain.append(max(rest, key=lambda gpu: self.score(chain[-1], gpu)))
        return chain


def parse_topology(text: str, source: str) -> Topology:
    """Reads the rows alone: the header's cells can run together."""
    plain = strip_ansi(text)
    rows = [line.split() for line in plain.splitlines() if re.match(r"\s*GPU\d+\s", line)]
    rows = [row[1:] for row in rows if "X" in row]
    is_link = re.compile(rf"X|NV\d{{1,3}}|{'|'.join(_PCIE_SCORES)}|N/A").fullmatch
    square = all(
        len(row) >= len(rows) and row[index] == "X" and all(map(is_link, row[: len(rows)]))
        for index, row in enumerate(rows)
    )
    if not square or not 1 <= len(rows) <= MAX_GPUS:
        raise InputError(f"{source} is not the whole output of `nvidia-smi topo -m`.")
    cpus = []
    for row in rows:
        cell = next(itertools.dropwhile(lambda cell: is_link(cell) and cell != "N/A", row), "")
        is_list = re.fullmatch(r"\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?)*", cell)
        cpus.append(parse_cpu_list(cell) if is_list else set())
    return Topology([row[: len(rows)] for row in rows], cpus)
