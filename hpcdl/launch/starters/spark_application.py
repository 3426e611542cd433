"""What `hpcdl spark` asks Spark for, checked and put as spark-submit's options."""

import glob
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from hpcdl.base.errors import InputError
from hpcdl.base.units import counted, parse_mib

EXECUTOR_WAIT_SECONDS = 600

_LOCAL_MASTER = re.compile(
    r"local(?:\[(?P<threads>\d+|\*)(?:, *\d+)?\])?"
    r"|local-cluster\[ *(?P<workers>\d+) *, *(?P<cores>\d+) *, *\d+ *\]"
)


@dataclass(frozen=True, kw_only=True)
class Application:
    """Each field is the flag of `hpcdl spark` of that name."""

    master: str
    name: str
    num_executors: int
    executor_cores: int
    devices: int = 0
    executor_memory: str | None = None
    mem: str | None = None
    queue: str | None = None
    files: Sequence[str] = ()
    archives: Sequence[str] = ()
    conf: Sequence[str] = ()

    def __post_init__(self) -> None:
        self._check_master()
        for setting in self.conf:
            if not re.match(r"spark\.[^=\s]+=", setting):
                raise InputError(f"--conf cannot be {setting!r}. Write spark.KEY=VALUE.")
        for flag, lists in (("--files", self.files), ("--archives", self.archives)):
            for entry in (entry for text in lists for entry in text.split(",")):
                path, _, alias = entry.partition("#")
                if alias and flag == "--files" and self.master != "yarn":
                    raise InputError(f"--files {entry}: only YARN renames files. Drop #{alias}.")
                if ":/" not in path and not glob.glob(path):
                    raise InputError(f"{flag}: there is no {path!r}. Check the path.")

    def _check_master(self) -> None:
        if local := _LOCAL_MASTER.fullmatch(self.master):
            cores = local["cores"] or local["threads"] or "1"
            cores = str(os.cpu_count() or 1) if cores == "*" else cores
            room = int(local["workers"] or 1) * (int(cores) // self.executor_cores)
            if room < self.num_executors:  # Spark would wait for more to join
                raise InputError(
                    f"--master {self.master} has room for {counted(room, 'executor')} of "
                    f"{counted(self.executor_cores, 'core')}, not {self.num_executors}. "
                    "Enlarge it, or lower --num-executors."
                )
        elif not re.fullmatch(r"yarn|(spark|k8s)://\S+", self.master):
            raise InputError(
                f"--master cannot be {self.master!r}. Write yarn, spark://HOST:PORT, "
                "local[CORES] or local-cluster[WORKERS,CORES,MEGABYTES]."
            )

    def options(self) -> list[str]:
        """For spark-submit."""
        settings: dict[str, object] = {
            "spark.executor.instances": self.num_executors,
            "spark.cores.max": self.num_executors * self.executor_cores,  # a standalone master's
            "spark.executor.cores": self.executor_cores,
            "spark.task.cpus": self.executor_cores,  # so that a task has its executor to itself
            "spark.dynamicAllocation.enabled": "false",  # barrier stages refuse it
            "spark.scheduler.barrier.maxConcurrentTasksCheck.interval": "1s",
            "spark.scheduler.barrier.maxConcurrentTasksCheck.maxFailures": EXECUTOR_WAIT_SECONDS,
            "spark.ui.enabled": "false",
            "spark.pyspark.driver.python": sys.executable,
            "spark.pyspark.python": os.environ.get("PYSPARK_PYTHON", sys.executable),
        }
        if self.devices:
            settings["spark.executor.resource.gpu.amount"] = self.devices
            settings["spark.task.resource.gpu.amount"] = self.devices
        if self.executor_memory:
            settings["spark.executor.memory"] = (
                f"{parse_mib(self.executor_memory, '--executor-memory')}m"
            )
        if self.mem:  # the ranks live outside the JVM's heap, but inside YARN's container
            settings["spark.executor.memoryOverhead"] = f"{parse_mib(self.mem, '--mem')}m"
        settings |= dict(setting.split("=", 1) for setting in self.conf)
        flags = {
            "--master": self.master,
            "--deploy-mode": "client",  # the driver must be beside the supervisor
            "--name": self.name,
            "--queue": self.queue,
            "--files": ",".join(self.files),
            "--archives": ",".join(self.archives),
        }
        words = [word for flag, value in flags.items() if value for word in (flag, value)]
        for key, value in settings.items():
            words += ["--conf", f"{key}={value}"]
        return words
