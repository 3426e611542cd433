"""Which of this node's GPUs the job uses, and in what order."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field

from hpcdl.base.errors import HpcdlError, InputError
from hpcdl.launch.node.claims import Claims
from hpcdl.launch.node.topology import Topology, parse_topology
from hpcdl.schedulers.registry import SCHEDULERS

_IDLE_MIB = 512


@dataclass(frozen=True)
class Card:
    index: int
    uuid: str
    used_mib: int


@dataclass
class GpuChoice:
    names: list[str]  # for CUDA_VISIBLE_DEVICES
    near_cpus: list[set[int]]
    warnings: list[str] = field(default_factory=list)


def nvidia_smi(*arguments: str) -> str | None:
    try:
        reply = subprocess.run(
            ["nvidia-smi", *arguments], capture_output=True, text=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if reply.returncode else reply.stdout


def installed_cards() -> list[Card]:
    listing = nvidia_smi("--query-gpu=index,uuid,memory.used", "--format=csv,noheader,nounits")
    rows = [[cell.strip() for cell in line.split(",")] for line in (listing or "").splitlines()]
    return [
        Card(int(row[0]), row[1], int(row[2]) if row[2].isdigit() else 0)
        for row in rows
        if len(row) == 3 and row[0].isdigit()
    ]


def granted_gpus(find_granted: Sequence[str] = ()) -> list[str] | None:
    """The entries are opaque: indices, UUIDs or MIG ids. None if nobody says."""
    said = [os.environ.get("CUDA_VISIBLE_DEVICES")]
    said += [scheduler.granted_gpus() for scheduler in SCHEDULERS.values()]
    listed = next((text for text in said if text is not None), None)
    if find_granted:
        reply = subprocess.run(find_granted, capture_output=True, text=True, timeout=60)
        if reply.returncode:
            raise HpcdlError(f"the site's gpus.find_granted command failed: {reply.stderr.strip()}")
        listed = reply.stdout
    elif listed is None:
        return None
    names = listed.replace(",", " ").split()
    return [name.removeprefix("gpu") for name in names if name not in ("-1", "NoDevFiles")]


def count_gpus() -> int:
    granted = granted_gpus()
    return len(installed_cards() if granted is None else granted)


def choose_gpus(
    count: int,
    claims: Claims,
    *,
    indices: Sequence[int] | None = None,
    find_granted: Sequence[str] = (),
    reverse_order: bool = False,
    in_job: bool = False,
) -> GpuChoice:
    """`count` GPUs (all if negative), or those at `indices` among the ones granted."""
    host, cards, warnings = os.uname().nodename, installed_cards(), []
    granted = granted_gpus(find_granted)
    names = [str(card.index) for card in cards] if granted is None else granted
    must_guess = granted is None and not indices and 0 < count < len(names)
    wanted = max(indices) + 1 if indices else count if count > 0 else max(1, len(names))
    if len(names) < wanted:
        seen = "nvidia-smi lists" if granted is None else "CUDA_VISIBLE_DEVICES grants"
        raise HpcdlError(
            f"the job needs {wanted} GPU(s) on {host}, but CUDA cannot see them: {seen} "
            f"{len(names)}. Check the node's driver and the site's GPU request, or use --cpu."
        )
    if must_guess:
        idle = [str(card.index) for card in cards if card.used_mib < _IDLE_MIB]
        names = [name for name in idle if claims.take(f"gpu/{name}")]
        if len(names) < count:
            raise HpcdlError(
                f"the job needs {count} GPU(s) on {host}, but only {len(names)} are idle. "
                "Name them with --gpu, or set gpus.find_granted in the site profile."
            )

    index_of = {name: card.index for card in cards for name in (str(card.index), card.uuid)}
    topology = _topology() if all(name in index_of for name in names) else None
    if indices:
        chosen = [names[index] for index in indices]
    elif topology and not reverse_order:
        name_of = {index_of[name]: name for name in names}
        chosen = [name_of[index] for index in topology.pick(wanted, name_of)]
    else:
        chosen = (names[::-1] if reverse_order else names)[:wanted]
    for name in set(names) - set(chosen):
        claims.release(f"gpu/{name}")
    if must_guess and in_job:
        warnings.append(
            f"the scheduler does not say which GPUs are this job's, so it takes the idle ones "
            f"{','.join(chosen)}. Set gpus.find_granted in the site profile."
        )
    if topology is None:
        return GpuChoice(chosen, [set() for _ in chosen], warnings)
    positions = [index_of[name] for name in chosen]
    if apart := topology.pairs_without_peer_access(positions):
        warnings.append(peer_access_warning(apart))
    return GpuChoice(chosen, [topology.cpus[index] for index in positions], warnings)


def peer_access_warning(pairs: Sequence[tuple[int, int]]) -> str:
    listed = ", ".join(f"{first}-{second}" for first, second in pairs[:6])
    more = f" and {len(pairs) - 6} more pairs" if len(pairs) > 6 else ""
    return f"GPUs {listed}{more} have no peer-to-peer link: their gradients go the long way round."


def _topology() -> Topology | None:
    try:
        return parse_topology(nvidia_smi("topo", "-m") or "", "nvidia-smi")
    except InputError:  # placement is then less good, but the job can run
        return None
