"""Answering `hpcdl stacks` and `hpcdl shell`, which ask through the run directory."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

import msgspec

from hpcdl.base.errors import HpcdlError
from hpcdl.launch.context import Context
from hpcdl.launch.messages import RankStack, SampleStacks, StacksSampled
from hpcdl.launch.node.enter import Entrance
from hpcdl.runs import requests
from hpcdl.runs.directory import RunDir
from hpcdl.schedulers.variables import for_other_nodes

LATE_SECONDS = 2.5  # that a rank's answer may take beyond the sampling
LONGEST_SAMPLE_SECONDS = 600.0


@dataclass
class _Survey:
    give_up_at: float
    stacks: dict[int, RankStack] = field(default_factory=dict)


class Questions:
    """`attend` is for the thread that may wait for the disk. The supervisor sends the `orders`."""

    def __init__(
        self, context: Context, run: RunDir, entrances: Callable[[], list[Entrance]]
    ) -> None:
        self.orders: SimpleQueue[SampleStacks] = SimpleQueue()
        self.exited: set[int] = set()
        self._slice, self._run, self._entrances = context.slice, run, entrances
        self._surveys: dict[str, _Survey] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._surveys)

    def hear(self, sampled: StacksSampled) -> None:
        if survey := self._surveys.get(sampled.name):
            survey.stacks[sampled.stack.rank] = sampled.stack

    def attend(self) -> None:
        for name, question in requests.take_questions(self._run).items():
            if not (entrances := self._entrances()):
                self._answer(name, is_starting=True)
            elif isinstance(seconds := question.get("stacks"), int | float):
                seconds = min(max(0.0, seconds), LONGEST_SAMPLE_SECONDS)
                self._surveys[name] = _Survey(time.monotonic() + seconds + LATE_SECONDS)
                self.orders.put(SampleStacks(name, seconds))
            else:
                shared = for_other_nodes(self._slice.environment)
                self._answer(name, entrances=entrances, environment=shared)
        for name, survey in list(self._surveys.items()):
            is_whole = len(survey.stacks.keys() | self.exited) >= self._slice.size
            if is_whole or time.monotonic() > survey.give_up_at:
                del self._surveys[name]
                self._answer(name, stacks=self._stacks(survey))

    def _stacks(self, survey: _Survey) -> list[RankStack]:
        stacks = []
        for rank in range(self._slice.size):
            absent = RankStack(rank=rank, state="exited" if rank in self.exited else "silent")
            stacks.append(survey.stacks.get(rank, absent))
            stacks[-1].host = self._slice.host_of(rank)
        return stacks

    def _answer(self, name: str, **reply: object) -> None:
        with suppress(HpcdlError):
            requests.answer(self._run, name, msgspec.to_builtins(reply))
