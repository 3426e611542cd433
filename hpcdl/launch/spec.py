"""What to start, where, and when to stop it."""

from dataclasses import dataclass, field
from pathlib import Path

from hpcdl.schedulers.base import Host, Scheduler
from hpcdl.sites.profile import Site

DEFAULT_GRACE_SECONDS = 120.0


@dataclass(frozen=True)
class Node:
    host: Host
    ranks: range
    cores: int | None  # None: all that the job may use there
    gpus: int  # 0: none. ALL_GPUS: as many as it has


ALL_GPUS = -1


@dataclass(kw_only=True)
class LaunchSpec:
    command: list[str]
    nodes: list[Node]
    scheduler: Scheduler
    site: Site
    engine: str = "torch"
    gpu_indices: list[int] | None = None  # among those granted
    hide_gpus: bool = False  # the job asked for none, so those it can see are other jobs'
    environment: dict[str, str] = field(default_factory=dict)
    hostfile: Path | None = None  # where to list the hosts, if not in the run directory
    launcher: list[str] | None = None  # given the ticket's path, it starts every node's agent
    cwd: str | None = None  # the ranks', if not ours; a relative one counts from each agent's
    before: Path | None = None
    archive: Path | None = None
    container: str | None = None
    deadline: float | None = None
    grace_seconds: float | None = None
    warn_of_deadline: bool = False  # signal the ranks one grace time ahead
    stop_signal: int | None = None  # sent in place of USR1 and USR2
    stall_timeout_seconds: float | None = None

    @property
    def size(self) -> int:
        return self.nodes[-1].ranks.stop

    @property
    def is_builtin(self) -> bool:
        """Whether the ranks are hpcdl's own, whose libraries and allocator we may choose."""
        words = self.command
        module = words[2] if words[1:2] == ["-m"] and len(words) > 2 else Path(words[0]).name
        return module.partition(".")[0] == "hpcdl" and not module.endswith((".py", ".sh"))

    def host_of(self, rank: int) -> str:
        return next(node.host.name for node in self.nodes if rank in node.ranks)
