"""Which of a site's nodes a request can go to."""

import math
from collections.abc import Iterable

from hpcdl.sites.profile import NodeKind, QueueLimits, Site


def kinds_in(site: Site, queue: str | None) -> list[NodeKind]:
    """All of them for a queue that no kind names, as one that only routes jobs on."""
    nodes = site.nodes
    if not nodes.kinds:
        limits = site.queues.get(queue or "", QueueLimits())
        gpus = nodes.gpus if limits.gpus is None else limits.gpus
        cores, memory = limits.cores or nodes.cores, limits.memory or nodes.memory
        return [NodeKind(cores=cores, gpus=gpus, memory=memory)]
    names = set((queue or "").split(","))
    if not names <= {name for kind in nodes.kinds for name in kind.queues}:
        return nodes.kinds
    return [kind for kind in nodes.kinds if not kind.queues or names & set(kind.queues)]


def large_enough(
    kinds: Iterable[NodeKind], cores: int | None, gpus: int, memory_mib: int | None
) -> list[NodeKind]:
    """What is not known of a node is taken to suffice."""
    return [
        kind
        for kind in kinds
        if all(
            has is None or has >= (asked or 0)
            for has, asked in (
                (kind.cores, cores),
                (kind.gpus, gpus),
                (kind.memory_mib, memory_mib),
            )
        )
    ]


def count_of(kinds: Iterable[NodeKind]) -> float:
    return sum(kind.count or math.inf for kind in kinds)
