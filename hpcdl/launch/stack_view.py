"""Many ranks' stacks as a few groups, with the rank that the others wait for. All pure."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Literal, get_args

from hpcdl.base.units import numbered
from hpcdl.launch.messages import RankStack, Sample

Activity = Literal["data", "computing", "waiting"]

STUCK_SHARE = 0.9  # of the time, spent waiting
SLOW_MARGIN = 0.25  # by which the others' share of waiting exceeds a slow rank's

_COLLECTIVE = re.compile(
    r"torch/distributed/(distributed_c10d|c10d_logger|rendezvous|_functional_coll)|"
    r"horovod/\w+/mpi_ops|horovod/common/basics|hpcdl/engines/|mpi4py|"
    r"^_(sync|verify|broadcast|distributed_broadcast)\w* .*torch/(distributed|nn/parallel)/"
)
_DATA = re.compile(r"torch/utils/data/|hpcdl/data/|/(datasets|webdataset|PIL)/|^__getitems?__ ")
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python[\d.]+/|\(<frozen |/hpcdl/rank/")
_DUMPED = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_WITHOUT_STACK = {
    "stopped": ("is stopped", "are stopped"),
    "exited": ("has exited", "have exited"),
    "silent": ("gives no Python stack", "give no Python stack"),
}


@dataclass(kw_only=True)
class Group:
    ranks: list[int]
    stack: list[str]  # innermost first
    text: str


@dataclass(kw_only=True)
class Shares:
    """Of one rank's time. They add up to 1."""

    rank: int
    host: str
    data: float
    computing: float
    waiting: float


@dataclass(kw_only=True)
class Stacks:
    """Its fields are the keys of `stacks --json`."""

    groups: list[Group]
    suspect: int | None = None
    reason: str = ""
    collective: str = ""  # what torch's flight recorder adds
    shares: list[Shares] = field(default_factory=list)

    @property
    def summary(self) -> str:
        return "; ".join(group.text for group in self.groups)


def view_of(stacks: Iterable[RankStack]) -> Stacks:
    ranks = sorted(stacks, key=lambda stack: stack.rank)
    alike: dict[tuple[str, ...], list[RankStack]] = defaultdict(list)
    for stack in ranks:
        alike[_place(stack)].append(stack)
    groups = [_group(place, members) for place, members in alike.items()]
    shares = [_shares(stack) for stack in ranks if stack.samples]
    view = Stacks(groups=sorted(groups, key=lambda group: -len(group.ranks)), shares=shares)
    view.suspect, view.reason = _suspect(ranks, view)
    return view


def dumped_frames(dump: Sequence[str]) -> list[str]:
    """The main thread's, which faulthandler prints last."""
    frames: list[str] = []
    for line in dump:
        if line.startswith(("Thread 0x", "Current thread 0x", "Stack (most")):
            frames = []
        elif found := _DUMPED.match(line):
            frames.append(f"{found[3]} ({found[1]}:{found[2]})")
    return frames


def activity_of(sample: Sample) -> Activity:
    if any(map(_DATA.search, sample.frames)):
        return "data"
    is_waiting = sample.is_blocked or any(map(_COLLECTIVE.search, sample.frames[:1]))
    return "waiting" if is_waiting else "computing"


def _usual(stack: RankStack) -> Sample:
    """The most frequent stack of the activity that takes most of its time."""
    activity = _counts(stack).most_common(1)[0][0]
    return next(sample for sample in stack.samples if activity_of(sample) == activity)


def _counts(stack: RankStack) -> Counter[Activity]:
    counts = Counter[Activity]()
    for sample in stack.samples:
        counts[activity_of(sample)] += sample.count
    return counts


def _shares(stack: RankStack) -> Shares:
    counts = _counts(stack)
    shares = {name: round(counts[name] / counts.total(), 3) for name in get_args(Activity)}
    return Shares(rank=stack.rank, host=stack.host, **shares)


def _place(stack: RankStack) -> tuple[str, ...]:
    """The verb for one rank and for several, the function, and what else sets a group apart."""
    if not stack.samples or not (frames := _usual(stack).frames):
        return (*_WITHOUT_STACK.get(stack.state, _WITHOUT_STACK["silent"]), "")
    own = next((frame for frame in frames if not _LIBRARY.search(frame)), frames[0])
    if activity_of(_usual(stack)) != "waiting":
        return "is in", "are in", _function(own), own.rpartition(":")[0]
    name = "backward" if "backward" in _function(frames[0]) else _function(frames[0])
    return "waits in", "wait in", name, own


def _function(frame: str) -> str:
    return frame.partition(" (")[0]


def _group(place: tuple[str, ...], members: list[RankStack]) -> Group:
    ranks, verb = [stack.rank for stack in members], place[len(members) > 1]
    frames = _usual(members[0]).frames if members[0].samples else []
    text = f"{numbered('rank', ranks)} {verb} {place[2]}".strip()
    return Group(ranks=ranks, stack=frames, text=text)


def _suspect(ranks: list[RankStack], view: Stacks) -> tuple[int | None, str]:
    waits = {share.rank: share.waiting for share in view.shares}
    stuck = [rank for rank, share in waits.items() if share >= STUCK_SHARE]
    odd_one = None
    if stuck and len(stuck) * 2 >= len(waits):
        odd_one, view.collective = _missing_collective(ranks)
    for stack in ranks:
        if stack.state == "stopped":
            return stack.rank, "it is stopped, as by SIGSTOP or a debugger"
    if len(waits) > 1:
        least = min(waits, key=waits.__getitem__)
        others = median(share for rank, share in waits.items() if rank != least)
        if others >= STUCK_SHARE and waits[least] <= 1 - STUCK_SHARE:
            return least, "the others wait for it"
        if others - waits[least] >= SLOW_MARGIN:
            return (
                least,
                f"it is slow: it waits {waits[least]:.0%} of the time, the others {others:.0%}",
            )
    if not stuck or len(stuck) < len(waits):
        view.collective = ""
        return None, ""
    for stack in ranks:
        if stack.state != "running":
            return stack.rank, f"it {_WITHOUT_STACK[stack.state][0]}, and the others wait"
    if odd_one is not None:
        return odd_one, "it is out of step with the others' collectives"
    if len(view.groups) > 1 and len(view.groups[-1].ranks) < len(view.groups[0].ranks):
        return view.groups[-1].ranks[0], "it waits in another place than the others"
    return None, ""


def _missing_collective(ranks: list[RankStack]) -> tuple[int | None, str]:
    """The first in which a group's ranks differ: some called another, or none."""
    calls: dict[str, dict[int, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    for stack in ranks:
        for one in stack.collectives:
            calls[one.group][stack.rank][one.number] = one.name
    for stack in ranks:  # every rank is in the first group, even before its first call
        if stack.joined_as is not None and "0" in calls:
            calls["0"].setdefault(stack.rank, {})
    for by_rank in calls.values():
        first = max(min(own) for own in by_rank.values() if own)
        for number in sorted({n for own in by_rank.values() for n in own if n >= first}):
            names = Counter(own[number] for own in by_rank.values() if number in own)
            usual = names.most_common(1)[0][0]
            if odd := [rank for rank, own in by_rank.items() if own.get(number) != usual]:
                other = by_rank[odd[0]].get(number)
                instead = f", which called {other} instead" if other else ""
                return odd[0], f"{usual} #{number} is missing on {numbered('rank', odd)}{instead}"
    return None, ""
