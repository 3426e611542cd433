"""What a user asks for: the flags of `submit`, checked as far as they can be alone."""

import os
import re
import signal
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, inspect

from hpcdl.base.errors import InputError
from hpcdl.base.units import parse_mib, parse_seconds

MAX_NODES = 100_000
MAX_PER_NODE = 4096

Count = Annotated[int, Meta(ge=1, le=MAX_NODES)]
PerNode = Annotated[int, Meta(ge=0, le=MAX_PER_NODE)]
Seconds = Annotated[float, Meta(ge=0, le=10**7)]

# The fields whose flag has another name.
_FLAG_NAMES = {"overrides": "set", "modules": "module", "directives": "directive"}
# These go into directives, where no scheduler's quoting can be trusted.
_WORD = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+@,/*:-]{0,255}")


class Request(Struct, kw_only=True, omit_defaults=True):
    """Each field is a flag of `submit`. It is stored in run.json, so no default may change."""

    command: list[str] = []
    solver: str | None = None
    overrides: list[str] = []
    weights: str | None = None
    snapshot: str | None = None
    global_batch: Annotated[int, Meta(ge=1, le=1 << 31)] | None = None
    parallel: str = "data"
    keep: Annotated[int, Meta(ge=0, le=1 << 31)] | None = None
    stage_data: bool = False
    engine: str = "auto"

    nodes: Count = 1
    gpus: PerNode | None = None
    gpu: str | None = None
    gpu_type: str | None = None
    cpu: bool = False
    cores: PerNode | None = None
    mem: str | None = None
    ranks_per_node: Annotated[int, Meta(ge=1, le=MAX_PER_NODE)] | None = None
    ranks: Annotated[int, Meta(ge=1, le=1 << 20)] | None = None  # on all nodes together
    time: str | None = None
    time_min: str | None = None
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
    data: list[str] = []
    trial: str | None = None
    skip_checks: bool = False

    sweep: list[str] = []
    points: str | None = None
    samples: Count | None = None
    seed: Annotated[int, Meta(ge=0, le=1 << 32)] | None = None
    pack: Annotated[int, Meta(ge=1, le=MAX_PER_NODE)] | None = None
    runs_per_gpu: Annotated[int, Meta(ge=1, le=MAX_PER_NODE)] | None = None
    run_time: str | None = None
    halving: bool = False
    first_rung: Annotated[int, Meta(ge=1, le=1 << 53)] | None = None
    metric: str | None = None
    goal: str | None = None
    throttle: Count | None = None
    after: list[str] = []
    after_any: list[str] = []
    requeue: bool = False
    signal: str | None = None
    grace: Seconds | None = None
    max_attempts: Count = 50
    retries: PerNode = 0
    restarts: PerNode = 0
    stall_timeout: Seconds | None = None
    idle_timeout: str | None = None

    def __post_init__(self) -> None:
        for name, (kind, default) in _fields().items():
            if (value := getattr(self, name)) != default:
                setattr(self, name, _converted(name, value, kind))
        for name in ("queue", "project", "qos", "gpu_type", "mail"):
            check_word(flag_of(name), getattr(self, name))
        for number, name in enumerate(self.env, 1):  # not by its text, which may be a secret
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise InputError(
                    f"--env number {number} does not start with a variable's name. "
                    "Write NAME=VALUE, with letters, digits and _ in NAME."
                )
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
        for name in ("time", "time_min", "trial", "idle_timeout", "run_time"):
            if (text := getattr(self, name)) is not None:
                parse_seconds(text, flag_of(name))
        parse_data(self.data)
        if self.mem is not None:
            parse_mib(self.mem, "--mem")
        if self.goal not in (None, "min", "max"):
            raise InputError(f"--goal cannot be {self.goal!r}. Choose min or max.")
        self.stop_signal()
        parse_gpu_indices(self.gpu)

    @property
    def has_own_environment(self) -> bool:
        """If so, what this shell can find says nothing of what the job will."""
        return bool(self.modules or self.conda or self.venv or self.container or self.archive)

    @property
    def is_sweep(self) -> bool:
        return bool(self.sweep or self.points)

    @property
    def servers(self) -> int:
        """The ranks that are started beside those asked for: a parameter server, or none."""
        return int(self.parallel == "async")

    def stop_signal(self) -> int | None:
        if self.signal is None:
            return None
        name = self.signal.upper().removeprefix("SIG")
        if name not in ("USR1", "USR2", "TERM", "INT"):
            raise InputError(f"--signal cannot be {self.signal!r}. Choose USR1, USR2, TERM or INT.")
        return signal.Signals[f"SIG{name}"].value


def parse_assignments(texts: Sequence[str]) -> dict[str, str]:
    for number, text in enumerate(texts, 1):
        if "=" not in text:
            raise InputError(f"--env number {number} has no value. Write NAME=VALUE.")
    return {text.partition("=")[0]: text.partition("=")[2] for text in texts}


def parse_data(texts: Sequence[str]) -> dict[str, str]:
    """Each --data's path by its name."""
    paths: dict[str, str] = {}
    for text in texts:
        name, _, path = text.partition("=")
        if not (path and re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.ASCII)):
            raise InputError(f"--data cannot be {text!r}. Write NAME=PATH, as in train=images.tar.")
        if name.upper() in map(str.upper, paths):
            raise InputError(f"--data names {name} twice. Give each its own name.")
        paths[name] = path
    return paths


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


def flag_of(name: str) -> str:
    return "--" + _FLAG_NAMES.get(name, name).replace("_", "-")


def value_type(name: str) -> inspect.Type:
    """What a field holds when it is set."""
    kind = inspect.type_info(_fields()[name][0])
    return kind.types[0] if isinstance(kind, inspect.UnionType) else kind


def default_of(name: str) -> object:
    return _fields()[name][1]


@cache
def _fields() -> dict[str, tuple[Any, object]]:
    return {
        one.name: (
            one.type,
            one.default_factory() if callable(one.default_factory) else one.default,
        )
        for one in msgspec.structs.fields(Request)
    }


def _converted(name: str, value: object, kind: Any) -> object:
    """Paths become text, and tuples lists."""
    try:
        plain = msgspec.to_builtins(value, enc_hook=os.fspath, builtin_types=[bytes])
        return msgspec.convert(plain, kind)
    except (TypeError, msgspec.ValidationError):
        raise InputError(_complaint(name, value)) from None


def _complaint(name: str, value: object) -> str:
    match value_type(name):
        case inspect.IntType(ge=least, le=most) | inspect.FloatType(ge=least, le=most):
            span = "" if most is None else f" from {least} to {most}"
            return f"{flag_of(name)} cannot be {value!r}. Give a number{span}."
        case inspect.ListType() if isinstance(value, str):
            return f"{name} is a list, not a string. Write {name}=[...], with each word an item."
        case inspect.ListType():
            wanted = "a list of strings"
        case inspect.DictType():
            wanted = "a dict of strings"
        case inspect.BoolType():
            wanted = "True or False"
        case _:
            wanted = "a string"
    return f"{name} cannot be this {type(value).__name__}. Give {wanted}."
