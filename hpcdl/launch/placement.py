"""Hosts -> how many ranks, cores and GPUs each one has."""

from dataclasses import dataclass, replace

from hpcdl.base.errors import HpcdlError
from hpcdl.base.log import warn
from hpcdl.base.units import counted
from hpcdl.schedulers.base import Host

ALL_GPUS = -1


@dataclass(frozen=True)
class Node:
    host: Host
    ranks: range
    cores: int | None  # None: all that the job may use there
    gpus: int  # 0: none. ALL_GPUS: as many as it has


def lay_out(
    hosts: list[Host], ranks: list[int], *, cores: int | None, gpus: int, slots_are_cores: bool
) -> list[Node]:
    nodes, first = [], 0
    for host, count in zip(hosts, ranks, strict=True):
        if count:
            own_cores = cores or (host.slots if slots_are_cores else None)
            nodes.append(Node(host, range(first, first + count), own_cores, gpus))
        first += count
    return nodes


def fit_allocation(
    hosts: list[Host], *, nodes: int, ranks_per_node: int, gpus: int, by_slots: bool
) -> list[Node]:
    """The ranks that were asked for, on an allocation of another shape.

    That is normal where a scheduler grants slots, not nodes. Hours of queueing are not thrown
    away for it: the ranks follow the slots.
    """
    listing = ", ".join(f"{host.name}:{host.slots}" for host in hosts[:16])
    if not by_slots:
        raise HpcdlError(
            f"the job asked for {counted(nodes, 'node')} but holds {len(hosts)} ({listing}). "
            "Check nodes.request and nodes.first_is_launch_node in the site profile."
        )
    warn(
        f"the job asked for {counted(nodes, 'equal node')} but was given the slots {listing}; the "
        "ranks follow the slots. A parallel environment with fixed slots per host would avoid this."
    )
    weights = [host.slots or 1 for host in hosts]
    shares = apportion(nodes * ranks_per_node, weights)
    laid = lay_out(hosts, shares, cores=None, gpus=gpus, slots_are_cores=True)
    return [
        Node(node.host, node.ranks, node.cores, -(-gpus * len(node.ranks) // ranks_per_node))
        for node in laid
    ]


def with_server(nodes: list[Node], gpus: list[int] | None) -> tuple[list[Node], list[int] | None]:
    """One more rank, rank 0, on the first node. It gets GPU 0 if the workers leave that free."""
    first, *rest = nodes
    shifted = [
        replace(node, ranks=range(node.ranks.start + 1, node.ranks.stop + 1)) for node in rest
    ]
    if gpus and 0 not in gpus and not rest:
        gpus = [0, *gpus]
    return [replace(first, ranks=range(first.ranks.stop + 1)), *shifted], gpus


def apportion(total: int, weights: list[int]) -> list[int]:
    """Whole shares in proportion to the weights, by largest remainder."""
    whole = sum(weights)
    shares = [total * weight // whole for weight in weights]
    by_remainder = sorted(range(len(weights)), key=lambda i: -(total * weights[i] % whole))
    for index in by_remainder[: total - sum(shares)]:
        shares[index] += 1
    return shares
