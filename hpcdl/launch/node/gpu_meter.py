"""Reading NVIDIA GPUs' use, memory and power. A driver can hang, so this has its own thread."""

import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from hpcdl.launch.messages import GpuReading

_BINDING_SECONDS = 0.5
_PROGRAM_SECONDS = 2.0  # or a hundred times what a call takes, up to the next
_LONGEST_SECONDS = 20.0
_FIELDS = "index,uuid,utilization.gpu,memory.used,memory.total,power.draw,power.limit"


class GpuMeter:
    def __init__(self, names: Sequence[str]) -> None:
        """`names` are those in CUDA_VISIBLE_DEVICES."""
        self._names = names
        self._readings: list[GpuReading] = []
        self._program: subprocess.Popen[str] | None = None
        self._is_closed = threading.Event()
        threading.Thread(target=self._follow, daemon=True).start()

    def take(self) -> list[GpuReading]:
        """All since the last call: several for a GPU, or none."""
        taken, self._readings = self._readings, []
        return taken

    def close(self) -> None:
        self._is_closed.set()
        if self._program:
            self._program.kill()

    def _follow(self) -> None:
        binding = _binding()
        while (binding or shutil.which("nvidia-smi")) and not self._is_closed.is_set():
            started = time.monotonic()
            readings = self._from_binding(binding) if binding else self._from_program()
            self._readings += readings
            least = _BINDING_SECONDS if binding else _PROGRAM_SECONDS
            self._is_closed.wait(
                min(max(least, 100 * (time.monotonic() - started)), _LONGEST_SECONDS)
            )

    def _from_binding(self, nvml: Any) -> list[GpuReading]:
        def asked(question: Callable[[Any], float], name: str) -> float | None:
            with suppress(nvml.NVMLError):  # a MIG slice tells neither its use nor its power
                if name.isdigit():
                    return question(nvml.nvmlDeviceGetHandleByIndex(int(name)))
                return question(nvml.nvmlDeviceGetHandleByUUID(name))
            return None

        questions: dict[str, Callable[[Any], float]] = {
            "busy": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
            "memory_mib": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used / 2**20,
            "total_mib": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).total / 2**20,
            "watts": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
            "limit_watts": lambda gpu: nvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000,
        }
        return [
            GpuReading(index=index, **{key: asked(one, name) for key, one in questions.items()})
            for index, name in enumerate(self._names)
        ]

    def _from_program(self) -> list[GpuReading]:
        command = ["nvidia-smi", f"--query-gpu={_FIELDS}", "--format=csv,noheader,nounits"]
        with suppress(OSError):
            self._program = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, errors="replace"
            )
            # With no timeout: a second call would only hang beside the first.
            return parse_readings(self._program.communicate()[0], self._names)
        return []


def parse_readings(reply: str, names: Sequence[str]) -> list[GpuReading]:
    rows = [[cell.strip() for cell in line.split(",")] for line in reply.splitlines()]
    by_name = {name: row[2:] for row in rows if len(row) == 7 for name in row[:2]}
    keys = ("busy", "memory_mib", "total_mib", "watts", "limit_watts")
    return [
        GpuReading(index=index, **dict(zip(keys, map(_number, by_name[name]), strict=True)))
        for index, name in enumerate(names)
        if name in by_name
    ]


def _number(cell: str) -> float | None:
    """None for [N/A] and the like."""
    return float(cell) if cell.isascii() and cell.replace(".", "", 1).isdigit() else None


def _binding() -> Any:
    with suppress(Exception):  # it is not installed, or there is no driver
        import pynvml

        pynvml.nvmlInit()
        return pynvml
    return None
