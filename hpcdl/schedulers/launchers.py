"""The site profile's `launcher`: what starts one task on each of a job's other hosts."""

from collections.abc import Sequence

from hpcdl.schedulers.base import Host, RemoteStart, Scheduler
from hpcdl.schedulers.registry import LOCAL
from hpcdl.sites.profile import Site


def remote_starts(
    site: Site, scheduler: Scheduler, hosts: Sequence[Host], remote: Sequence[int]
) -> list[RemoteStart]:
    if not remote:
        return []
    if site.launcher == "jsrun":
        whole_nodes = ["-r", "1", "-a", "1", "-c", "ALL_CPUS", "-g", "ALL_GPUS", "-b", "none"]
        return [RemoteStart(["jsrun", "-n", str(len(hosts)), *whole_nodes], "JSM_NAMESPACE_RANK")]
    return (LOCAL if site.launcher == "ssh" else scheduler).remote_starts(hosts, remote)
