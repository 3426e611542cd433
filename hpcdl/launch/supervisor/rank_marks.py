"""What the ranks' Pythons have said of themselves."""

from collections import defaultdict
from collections.abc import Iterable

from hpcdl.base.units import numbered
from hpcdl.launch.messages import Mark
from hpcdl.rank import probe


class RankMarks:
    def __init__(self) -> None:
        self.first_rank_pids: set[int] = set()
        self._values: dict[str, dict[int, str]] = defaultdict(dict)  # by mark and rank

    def add(self, rank: int, marks: Iterable[Mark]) -> None:
        for pid, name, value in marks:
            self._values[name].setdefault(rank, value)
            if rank == 0:
                self.first_rank_pids.add(pid)
            if name == probe.PYTHON:
                self._values[name][rank] = value

    def of(self, name: str) -> dict[int, str]:
        """The ranks that made this mark, with its value."""
        return dict(self._values[name])

    def separate_worlds(self, *, has_mpirun: bool) -> str | None:
        """Words for it, if several ranks train and do not talk to each other."""
        joined, uses_mpi = self.of(probe.JOINED), self.of(probe.USES_MPI)
        if len(first := [rank for rank, place in joined.items() if place == "0"]) > 1:
            return (
                f"{numbered('rank', first)} each started a world of their own, so they do not "
                "train together. Call init_process_group with no rank or world_size, and start "
                "no launcher in the command."
            )
        alone = self.of(probe.OPTIMIZES).keys() - joined.keys()
        if len(alone) < 2 or (uses_mpi and has_mpirun):
            return None
        fix = "Use init_process_group and DistributedDataParallel, or ask for one rank."
        return (
            f"{numbered('rank', alone)} each trained in a world of one, and shared no gradients. "
            + ("Horovod and MPI need --engine horovod." if uses_mpi else fix)
        )
