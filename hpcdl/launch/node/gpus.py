"""Which of this node's GPUs the job uses, and in what order."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field

from hpcdl.base.errors import HpcdlError, InputError
from hpcdl.base.gpu_vendors import AMD, NVIDIA, VENDORS, Vendor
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
    vendor: Vendor
    names: list[str]
    near_cpus: list[set[int]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def variables(self) -> dict[str, str]:
        """Those that show a process these GPUs, in this order, and no others."""
        positions = ",".join(map(str, range(len(self.names))))
        return {
            self.vendor.variable: ",".join(self.names),
            **{name: positions for name in self.vendor.narrowing if name in os.environ},
            **{name: os.environ.get(name, text) for name, text in self.vendor.settings.items()},
        }


def hiding_gpus() -> dict[str, str]:
    """Intel's cannot be hidden like this: an empty mask shows them all."""
    may_be_amd = AMD.variable in os.environ or shutil.which(AMD.listing[0])
    return {NVIDIA.variable: "", **({AMD.variable: ""} if may_be_amd else {})}


def nvidia_smi(*arguments: str) -> str | None:
    return _output_of(["nvidia-smi", *arguments])


def installed_cards() -> tuple[Vendor, list[Card]]:
    for vendor in VENDORS:
        lines = (_output_of(vendor.listing) or "").splitlines()
        if rows := [row.groupdict() for line in lines if (row := re.match(vendor.card, line))]:
            return vendor, [_card(row) for row in rows]
    # A scheduler may set every maker's variable unless it is told whose the cards are.
    return next((vendor for vendor in VENDORS if vendor.variable in os.environ), NVIDIA), []


def granted_gpus(request: str = "") -> list[str] | None:
    """The entries are opaque: indices, UUIDs or MIG ids. None if nobody says."""
    return _granted(*installed_cards(), request)


def count_gpus(request: str = "") -> int:
    vendor, cards = installed_cards()
    granted = _granted(vendor, cards, request)
    return len(cards if granted is None else granted)


def choose_gpus(
    count: int,
    claims: Claims,
    *,
    indices: Sequence[int] | None = None,
    request: str = "",
    find_granted: Sequence[str] = (),
    reverse_order: bool = False,
    in_job: bool = False,
) -> GpuChoice:
    """`count` GPUs (all if negative), or those at `indices` among the ones granted."""
    host, (vendor, cards), warnings = os.uname().nodename, installed_cards(), []
    granted = _found_by(find_granted) if find_granted else _granted(vendor, cards, request)
    names = [str(card.index) for card in cards] if granted is None else granted
    must_guess = granted is None and not indices and 0 < count < len(names)
    wanted = max(indices) + 1 if indices else count if count > 0 else max(1, len(names))
    if len(names) < wanted:
        seen = f"{vendor.listing[0]} lists" if granted is None else f"{vendor.variable} grants"
        raise HpcdlError(
            f"the job needs {wanted} GPU(s) on {host}, but {vendor.runtime} cannot see them: "
            f"{seen} {len(names)}. Check the node's driver and the site's GPU request, "
            "or use --cpu."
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
    is_mapped = vendor is NVIDIA and all(name in index_of for name in names)
    topology = _topology() if is_mapped else None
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
        return GpuChoice(vendor, chosen, [set() for _ in chosen], warnings)
    positions = [index_of[name] for name in chosen]
    if apart := topology.pairs_without_peer_access(positions):
        warnings.append(peer_access_warning(apart))
    return GpuChoice(vendor, chosen, [topology.cpus[index] for index in positions], warnings)


def peer_access_warning(pairs: Sequence[tuple[int, int]]) -> str:
    listed = ", ".join(f"{first}-{second}" for first, second in pairs[:6])
    more = f" and {len(pairs) - 6} more pairs" if len(pairs) > 6 else ""
    return f"GPUs {listed}{more} have no peer-to-peer link: their gradients go the long way round."


def _granted(vendor: Vendor, cards: list[Card], request: str) -> list[str] | None:
    listed = (os.environ.get(name) for name in (vendor.variable, *vendor.narrowing))
    if not (lists := [_names(text) for text in listed if text is not None]):
        answers = (one.granted_gpus(len(cards), request) for one in SCHEDULERS.values())
        return next((names for names in answers if names is not None), None)
    names, narrowed = lists[0], lists[:2][-1]
    by_position = {str(position): name for position, name in enumerate(names)}
    if narrowed != names and by_position.keys() >= set(narrowed):  # else they only say it twice
        return [by_position[position] for position in narrowed]
    return names


def _found_by(command: Sequence[str]) -> list[str]:
    reply = subprocess.run(command, capture_output=True, text=True, timeout=60)
    if reply.returncode:
        raise HpcdlError(f"the site's gpus.find_granted command failed: {reply.stderr.strip()}")
    return _names(reply.stdout)


def _names(listed: str) -> list[str]:
    names = listed.replace(",", " ").split()
    return [name.removeprefix("gpu") for name in names if name not in ("-1", "NoDevFiles")]


def _card(row: dict[str, str]) -> Card:
    used_mib = int(row.get("mib") or 0) + (int(row.get("bytes") or 0) >> 20)
    return Card(int(row["index"]), row.get("uuid", ""), used_mib)


def _output_of(command: Sequence[str]) -> str | None:
    try:
        reply = subprocess.run(command, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if reply.returncode else reply.stdout


def _topology() -> Topology | None:
    try:
        return parse_topology(nvidia_smi("topo", "-m") or "", "nvidia-smi")
    except InputError:  # placement is then less good, but the job can run
        return None
