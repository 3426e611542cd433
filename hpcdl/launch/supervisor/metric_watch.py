"""What an attempt's metrics show as they are written: where it began, how far it got, any NaN."""

from contextlib import suppress

from hpcdl.runs.directory import RunDir
from hpcdl.runs.metrics import Record, finite, measurements, parse

_READ_BYTES = 4 << 20


class MetricWatch:
    def __init__(self, run: RunDir) -> None:
        self.first: list[float] | None = None  # the epoch and the step
        self.last: list[float] | None = None
        self.nan: str | None = None
        self.reached_last_step = False
        self._file, self._position = run.metrics_file, 0
        self._last_step: float | None = None
        with suppress(OSError):
            self._position = self._file.stat().st_size

    def read_on(self) -> None:
        with suppress(OSError), self._file.open("rb") as file:
            if file.seek(0, 2) < self._position:  # the script has written it afresh
                self._position = 0
            file.seek(self._position)
            while whole := (block := file.read(_READ_BYTES))[: block.rfind(b"\n") + 1]:
                self._position = file.seek(self._position + len(whole))
                for record in parse(whole.splitlines()):
                    self._note(record)

    def _note(self, record: Record) -> None:
        step = record["iteration"]
        for name, value in measurements(record).items():
            if value is None and "loss" in name.lower() and not self.nan:
                self.nan = (
                    f"the {record['phase']} metric {name} was NaN or infinite at step {step}. "
                    "Try a lower learning rate, and check the data."
                )
        if record["phase"] == "train":
            self.last = [finite(record.get("epoch")) or 0, step]
            self.first = self.first or self.last
            self._last_step = finite(record.get("max_iter")) or self._last_step
            self.reached_last_step = bool(self._last_step and step >= self._last_step)
