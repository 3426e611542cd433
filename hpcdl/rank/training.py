"""What the callbacks for other trainers share: progress, when to stop, and where to go on from."""

from __future__ import annotations

import itertools
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from . import metrics, stopping
from .environment import CHECKPOINTS, REQUEUE, RUN_DIR, heartbeat, is_first_rank, joined_rank

_PROGRESS_SECONDS = 10.0
_calls = itertools.count(1)


class Training:
    """One call of a trainer. A script that makes several has a checkpoint for each."""

    def __init__(self) -> None:
        self.is_managed = not stopping.has_own_handler()  # else it also resumes by itself
        self.may_stop = self.is_managed and REQUEUE in os.environ
        self.stem = os.path.join(os.environ[RUN_DIR], CHECKPOINTS, str(next(_calls)))
        self.last_step: int | None = None
        self._poll = stopping.Poll()
        self._logged_at = time.monotonic()
        self._remembered = ""

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Afterwards a warning is still ignored, so that the script may finish in peace."""
        self.listen()
        try:
            yield
        finally:
            stopping.stop_listening(signal.SIGTERM)

    def listen(self) -> None:
        if self.may_stop:
            stopping.listen()

    def should_stop(self) -> bool:
        return self.may_stop and self._poll.should_stop()

    def stop(self, step: int) -> NoReturn:
        self.say(f"saved step {step} in {self._remembered}")
        if joined_rank() is not None:  # a rank that left first would fail one that still saves
            distributed = sys.modules["torch.distributed"]
            distributed.barrier()
            distributed.destroy_process_group()
        stopping.requeue()

    def log(self, step: int, values: Mapping[str, Any], phase: str = "train") -> None:
        for own_phase, own in metrics.by_phase(values, phase).items():
            if own_phase == "train":
                self._logged_at = time.monotonic()
                own.update({"max_iter": self.last_step} if self.last_step else {})
            metrics.log_all(step, own_phase, own)

    def is_progress_due(self) -> bool:
        heartbeat()
        return time.monotonic() - self._logged_at > _PROGRESS_SECONDS

    def remember(self, checkpoint: str) -> None:
        """Call it once the checkpoint is whole."""
        is_new, self._remembered = checkpoint != self._remembered, checkpoint
        if is_new and self.is_managed and is_first_rank():
            with suppress(OSError):
                os.makedirs(os.path.dirname(self.stem), exist_ok=True)
                with open(f"{self.stem}.part", "wb") as file:
                    file.write(os.fsencode(os.path.abspath(checkpoint)))
                os.replace(f"{self.stem}.part", f"{self.stem}.latest")

    def checkpoint(self) -> str | None:
        """The latest of an earlier attempt. Other runs' files in the same folder do not count."""
        with suppress(OSError), open(f"{self.stem}.latest", "rb") as file:
            path = os.fsdecode(file.read())
            if self.is_managed and os.path.exists(path):
                self.say(f"resuming from {path}")
                return path
            if self.is_managed:
                self.say(f"warning: {path} is gone, so training cannot resume from it")
        return None

    def say(self, message: str) -> None:
        if is_first_rank():
            print(f"\nhpcdl: {message}", file=sys.stderr)
