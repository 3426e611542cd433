"""For a user's script that is to outlive its walltime under `hpcdl submit --requeue`.

    from hpcdl import walltime

    for step in range(first_step, steps):
        ...
        if walltime.should_stop():
            save_checkpoint()
            walltime.requeue()

Importing this takes over SIGUSR1, SIGUSR2 and SIGTERM. It needs only the standard library.
"""

import math
import signal
import sys
import threading
import time
from typing import NoReturn

from hpcdl.base.errors import EXIT_CONTINUE
from hpcdl.rank.environment import deadline, heartbeat

__all__ = ["heartbeat", "requeue", "seconds_left", "should_stop"]

_received: list[int] = []

if threading.current_thread() is threading.main_thread():
    for _number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
        signal.signal(_number, lambda number, _: _received.append(number))


def seconds_left() -> float:
    return (deadline() or math.inf) - time.time()


def should_stop() -> bool:
    """Whether to save and stop now. Every rank calls it at the same step, and all get one answer.

    The signal reaches ranks at different steps, so under torch.distributed or Horovod they agree
    by an allreduce. It also counts as a sign of life for --stall-timeout.
    """
    heartbeat()
    torch, horovod = sys.modules.get("torch"), sys.modules.get("horovod.torch")
    if torch and torch.distributed.is_available() and torch.distributed.is_initialized():
        backends = torch.distributed.get_backend_config()  # such as "cpu:gloo,cuda:nccl"
        device = "cpu" if "cpu:" in backends else backends.partition(":")[0]
        votes = torch.tensor([len(_received)], device=device)
        torch.distributed.all_reduce(votes)
        return bool(votes.item())
    if torch and horovod and horovod.is_initialized():
        return bool(horovod.allreduce(torch.tensor([len(_received)]), op=horovod.Sum).item())
    return bool(_received)


def requeue() -> NoReturn:
    """End this rank, asking for the job to be continued."""
    sys.exit(EXIT_CONTINUE)
