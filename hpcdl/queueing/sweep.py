"""`--sweep key=a,b`: one request for each combination of values."""

import itertools
import math
import re

from msgspec.structs import replace

from hpcdl.base.errors import InputError
from hpcdl.base.log import warn
from hpcdl.runs.request import Request

MAX_SWEEP_RUNS = 1000  # Slurm's default limit on an array


def sweep_points(request: Request) -> list[dict[str, str]]:
    axes: dict[str, list[str]] = {}
    for text in request.sweep:
        key, _, listed = text.partition("=")
        values = re.findall(r"(?:[^,\[]|\[[^\]]*\])+", listed)  # [1,2] is one value
        if not re.fullmatch(r"[A-Za-z_][\w.-]*", key, re.ASCII) or not values or key in axes:
            raise InputError(f"--sweep cannot be {text!r}. Write KEY=A,B, and each key once.")
        axes[key] = values
        if request.command and not any(f"{{{key}}}" in word for word in request.command):
            warn(f"the command has no {{{key}}}, so only ${_variable(key)} will carry the value.")
    if (count := math.prod(map(len, axes.values()))) > MAX_SWEEP_RUNS:
        raise InputError(f"this sweep has {count} runs; the limit is {MAX_SWEEP_RUNS}. Split it.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def at_point(request: Request, point: dict[str, str]) -> Request:
    if not request.command:
        settings = [f"{key}={value}" for key, value in point.items()]
        return replace(request, overrides=request.overrides + settings, sweep=[])
    command = [
        re.sub(r"\{([\w.-]+)\}", lambda field: point.get(field[1], field[0]), word)
        for word in request.command
    ]
    variables = {_variable(key): value for key, value in point.items()}
    return replace(request, command=command, env=request.env | variables, sweep=[])


def _variable(key: str) -> str:
    return "HPCDL_SWEEP_" + re.sub(r"\W", "_", key).upper()
