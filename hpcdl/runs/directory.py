"""The paths inside a run directory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpcdl.base.errors import InputError
from hpcdl.runs.files import read_json, write_json


@dataclass(frozen=True)
class RunDir:
    path: Path

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def script(self) -> Path:
        return self.path / "job.sh"

    @property
    def stage(self) -> Path:
        return self.path / "stage"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def job_log(self) -> Path:
        """Everything the job printed, each rank's lines prefixed."""
        return self.logs / "job.log"

    @property
    def scheduler_log(self) -> Path:
        return self.logs / "scheduler.log"

    @property
    def attempts(self) -> Path:
        return self.path / "attempts"

    @property
    def leases(self) -> Path:
        return self.path / "leases"

    @property
    def submission_file(self) -> Path:
        return self.path / "job.json"

    @property
    def cancellation_file(self) -> Path:
        return self.path / "cancelled.json"

    @property
    def setup_failure_file(self) -> Path:
        """One line, written by the job script if it fails before any Python has run."""
        return self.logs / "setup-failed.txt"

    @property
    def sweep_file(self) -> Path:
        """Present instead of run.json in a folder that holds a sweep's runs."""
        return self.path / "sweep.json"

    @property
    def snapshots(self) -> Path:
        return self.path / "snapshots"

    @property
    def model(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def result_file(self) -> Path:
        return self.path / "result.json"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    def rank_log(self, rank: int) -> Path:
        return self.logs / f"rank{rank}.log"

    def hostfile(self, ranks: int) -> Path:
        return self.path / f"x{ranks}.hosts"

    def exists(self) -> bool:
        return self.record_file.is_file()

    def record(self) -> dict[str, Any]:
        """run.json as stored. `read_job` and `read_summary` give it with types."""
        record = read_json(self.record_file)
        if record is None:
            raise InputError(f"{self.path} is not a run directory: it has no run.json.")
        return record

    def write_record(self, record: dict[str, Any]) -> None:
        write_json(self.record_file, record)

    def result(self) -> dict[str, Any] | None:
        """What the trainer wrote when it last stopped: `state`, `iterations`, `test`."""
        return read_json(self.result_file)

    def write_result(self, result: dict[str, Any]) -> None:
        write_json(self.result_file, result)
