"""Write snapshots on rank 0. Training waits for a copy in memory, not for the disk."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import safetensors.torch
import torch
from torch import Tensor

from hpcdl.base.errors import HpcdlError
from hpcdl.config.plan import TrainingPlan
from hpcdl.data.scratch import publishing
from hpcdl.nets.layered import LayeredNet
from hpcdl.nets.net import Net
from hpcdl.nets.weight_files import write_weights
from hpcdl.runs import snapshots
from hpcdl.runs.directory import RunDir
from hpcdl.train.restoring import all_weights, history_key

_ASSUMED_BYTES_PER_SECOND = 100e6  # until a snapshot has been timed


class Saver:
    def __init__(self, run: RunDir, plan: TrainingPlan, nets: Sequence[Net], batch: int) -> None:
        self._run = run
        self._plan = plan
        self._nets = nets
        self._facts = {"global_batch": batch, "solver_type": plan.solver.type}
        self._thread = ThreadPoolExecutor(1, "snapshots")
        self._writing: Future[None] | None = None
        weight_bytes = sum(tensor.nbytes for tensor in all_weights(nets).values())
        before = (run.result() or {}).get("snapshot_seconds")
        #: How long a snapshot takes: the slowest of this attempt, else the last attempt's.
        self.seconds: float = before or 3 * weight_bytes / _ASSUMED_BYTES_PER_SECOND
        self._measured_seconds = 0.0

    def save(self, iteration: int, history: Mapping[str, list[Tensor]], *, export: bool) -> None:
        """With `export`, the weights also go where the solver's snapshot_prefix says."""
        self.wait()
        started = time.monotonic()
        tensors = all_weights(self._nets) | {
            history_key(name, slot): tensor
            for name, slots in history.items()
            for slot, tensor in enumerate(slots)
        }
        plain = torch.contiguous_format
        copies = {key: x.to("cpu", memory_format=plain, copy=True) for key, x in tensors.items()}
        self._writing = self._thread.submit(self._write, iteration, copies, export, started)

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(
        self, iteration: int, tensors: dict[str, Tensor], export: bool, started: float
    ) -> None:
        run, prefix, net = self._run, self._plan.solver.snapshot_prefix, self._nets[0]
        # The export comes first: once the snapshot is there, no later attempt comes back here.
        if prefix and export:
            description = net.description if isinstance(net, LayeredNet) else None
            location = f"{prefix}_iter_{iteration}.{'caffemodel' if description else 'safetensors'}"
            with publishing(location) as path:
                write_weights(path, {key: tensors[key] for key in net.weights()}, description)
        header = snapshots.metadata({**self._facts, "iteration": iteration})
        try:
            snapshots.write(run, iteration, safetensors.torch.save(tensors, header))
        except HpcdlError as error:
            newest = snapshots.newest_iteration(run)
            kept = f" The snapshot of iteration {newest} is kept." if newest else ""
            raise HpcdlError(f"{error}{kept}") from error
        snapshots.prune(run, self._plan.keep or 0)
        self.seconds = self._measured_seconds = max(
            self._measured_seconds, time.monotonic() - started
        )
