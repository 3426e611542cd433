"""What a user asks for: the flags of `submit`, checked as far as they can be alone."""

import re
import signal
from collections.abc import Sequence

from msgspec import Struct

from hpcdl.base.errors import InputError
from hpcdl.base.units import parse_mib, parse_seconds

MAX_NODES = 100_000
MAX_PER_NODE = 4096

# These go into directives, where no scheduler's quoting can be trusted.
_WORD = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+@,/*:-]{0,255}")


class Request(Struct, kw_only=True, omit_defaults=True):
    """Each field is the flag of the same name in docs/commands.md."""

    command: list[str] = []
    solver: str | None = None
    overrides: list[str] = []
    weights: str | None = None
    snapshot: str | None = None
    global_batch: int | None = None
    parallel: str = "data"
    keep: int | None = None
    engine: str = "auto"

    nodes: int = 1
    gpus: int | None = None
    gpu: str | None = None
    gpu_type: str | None = None
    cpu: bool = False
    cores: int | None = None
    mem: str | None = None
    ranks_per_node: int | None = None
    time: str | None = None
    hostfile: str | None = None

    name: str | None = None
    run_dir: str | None = None
    scheduler: str | None = None
    site: str | None = None
    queue: str | None = None
    project: str | None = None
    qos: str | None = None
    priority: int | None = None
    exclusive: bool = False
    exclude: list[str] = []
    mail: str | None = None
    directives: list[str] = []
    template: str | None = None

    modules: list[str] = []
    conda: str | None = None
    venv: str | None = None
    container: str | None = None
    archive: str | None = None
    env: dict[str, str] = {}
    before: str | None = None
    stage: list[str] = []

    sweep: list[str] = []
    throttle: int | None = None
    after: list[str] = []
    requeue: bool = False
    signal: str | None = None
    grace: float | None = None
    max_attempts: int = 50
    retries: int = 0
    stall_timeout: float | None = None

    def __post_init__(self) -> None:
        for name in ("nodes", "max_attempts", "throttle"):
            _check_range(name, getattr(self, name), 1, MAX_NODES)
        for name, least in (("gpus", 0), ("cores", 0), ("ranks_per_node", 1), ("retries", 0)):
            _check_range(name, getattr(self, name), least, MAX_PER_NODE)
        for name in ("grace", "stall_timeout"):
            _check_range(name, getattr(self, name), 0, 10**7)
        for name in ("queue", "project", "qos", "gpu_type", "mail"):
            check_word(_flag(name), getattr(self, name))
        for name in self.env:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise InputError(f"--env: {name!r} is not a variable's name. Write NAME=VALUE.")
        if any(not line.isprintable() for line in self.directives):
            raise InputError("--directive takes one line. Repeat the flag for more.")
        if any("\0" in text for text in [*self.command, *self.env.values(), self.name or ""]):
            raise InputError("an argument holds a NUL character, which no program can be given.")
        if self.cpu and (self.gpus or self.gpu or self.gpu_type):
            raise InputError("--cpu and a request for GPUs contradict each other. Keep one.")
        if self.solver and self.command:
            raise InputError("give either --solver or a command after --, not both.")
        if self.conda and self.venv:
            raise InputError("give either --conda or --venv, not both.")
        if self.time is not None:
            parse_seconds(self.time, "--time")
        if self.mem is not None:
            parse_mib(self.mem, "--mem")
        self.stop_signal()
        parse_gpu_indices(self.gpu)

    @property
    def has_own_environment(self) -> bool:
        """If so, what this shell can find says nothing of what the job will."""
        return bool(self.modules or self.conda or self.venv or self.container or self.archive)

    def stop_signal(self) -> int | None:
        if self.signal is None:
            return None
        name = self.signal.upper().removeprefix("SIG")
        if name not in ("USR1", "USR2", "TERM", "INT"):
            raise InputError(f"--signal cannot be {self.signal!r}. Choose USR1, USR2, TERM or INT.")
        return signal.Signals[f"SIG{name}"].value


def parse_assignments(texts: Sequence[str]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise InputError(f"--env {text!r} has no value. Write NAME=VALUE.")
    return {text.partition("=")[0]: text.partition("=")[2] for text in texts}


def parse_gpu_indices(text: str | None) -> list[int] | None:
    """None for `all`, as for no flag."""
    if text is None or text == "all":
        return None
    if not re.fullmatch(r"[0-9]{1,3}(, ?[0-9]{1,3})*", text):
        raise InputError(f"--gpu cannot be {text!r}. Write indices, as in 0,1, or 'all'.")
    indices = [int(index) for index in text.split(",")]
    if len(set(indices)) < len(indices):
        raise InputError(f"--gpu {text} names a GPU twice. Name each once.")
    return indices


def check_word(what: str, text: str | None) -> None:
    if text is not None and not _WORD.fullmatch(text):
        raise InputError(f"{what} cannot be {text!r}: use letters, digits and _.+@,/*:- only.")


def _check_range(name: str, value: float | None, least: int, most: int) -> None:
    if value is not None and not least <= value <= most:
        raise InputError(f"{_flag(name)} cannot be {value}. Give a number from {least} to {most}.")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
