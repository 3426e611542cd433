"""A command that starts ranks itself would do so in every rank, and train separate worlds."""

import os
import re
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from hpcdl.base.errors import InputError
from hpcdl.base.log import note
from hpcdl.base.units import counted
from hpcdl.queueing.launcher_lines import LauncherLine, launcher_line, launchers_in
from hpcdl.runs.request import MAX_PER_NODE, Request, parse_gpu_indices

MAX_SCRIPT_BYTES = 1 << 20

_JOINS_OTHER_NODES = re.compile(r"node.rank|machine.rank|rdzv.endpoint")


class _Unclear(Exception):
    """With the reason."""


def with_one_world(request: Request, nodes: int, per_node: int | None = None) -> Request:
    """Without its launcher, where hpcdl can start the same ranks. `per_node` is the default."""
    if not request.command or request.skip_checks:
        return request
    gpus = len(parse_gpu_indices(request.gpu) or []) or request.gpus
    per_node = request.ranks_per_node or per_node or gpus or 1
    if not (line := launcher_line(request.command)):
        _refuse_in_script(request.command, nodes, per_node)
        return request
    if nodes == request.ranks_per_node == 1 and not (line.is_mpi or line.is_scheduler_s):
        return request  # the user has left the ranks to it
    while line.is_scheduler_s and line.rest and (inner := launcher_line(line.rest)):
        line = inner  # which it started once on each node
    try:
        count = _ranks_per_node(line, request, nodes) or per_node
    except _Unclear as reason:
        is_one_node = nodes == 1 and line.values.get("nodes", "1") == "1"
        if is_one_node and (per_node == 1 or (line.runs_python and not request.ranks_per_node)):
            note(f"{line.name} starts the ranks itself, so hpcdl starts it once: {reason}.")
            return replace(request, ranks_per_node=1)
        raise InputError(_refusal(line, str(reason), request, nodes, per_node)) from None
    command = _command(line, request)
    ranks = f"{counted(count, 'rank')} on " + (
        f"each of {nodes} nodes" if nodes > 1 else "one node"
    )
    note(f"hpcdl starts the ranks in place of {line.name}: {ranks}, as one world.")
    variables = dict(line.variables)
    if precision := line.values.get("precision"):
        variables["ACCELERATE_MIXED_PRECISION"] = precision
    variables |= {"ACCELERATE_USE_CPU": "true"} if "cpu" in line.switches else {}
    restarts = line.values.get("restarts", "")
    engine = "horovod" if line.is_mpi else "torch" if line.runs_python else "auto"
    return replace(
        request,
        command=command,
        ranks_per_node=count,
        env=variables | request.env,
        restarts=request.restarts
        or (min(int(restarts), MAX_PER_NODE) if restarts.isdecimal() else 0),
        engine=engine if request.engine == "auto" else request.engine,
    )


def _ranks_per_node(line: LauncherLine, request: Request, nodes: int) -> int | None:
    if not line.rest:
        raise _Unclear("nothing follows its options")
    if line.unknown:
        raise _Unclear(f"hpcdl has nothing in place of its {line.unknown}")
    if line.name.startswith("accelerate") and _has_accelerate_settings():
        raise _Unclear("it has settings in its default_config.yaml")
    if line.is_mpi and (":" in line.rest or request.engine == "torch"):
        raise _Unclear("its ranks are not those that the flags describe")
    stated = "1" if "standalone" in line.switches else line.values.get("nodes", str(nodes))
    least, _, most = stated.partition(":")
    if not _number(least) <= nodes <= _number(most or least):
        raise _Unclear(f"it is told of {stated} node(s), and the job has {nodes}")
    count = None
    if (text := line.values.get("per_node")) in ("gpu", "auto"):
        if not (request.gpus or request.gpu):
            raise _Unclear(f"it is to start a rank for each {text}, and no GPU is asked for")
    elif text:
        count = _number(text)
    if total := line.values.get("total"):
        if _number(total) % nodes or count not in (None, _number(total) // nodes):
            raise _Unclear(f"its {total} ranks do not divide among {nodes} nodes")
        count = _number(total) // nodes
    if count and request.ranks_per_node not in (None, 1, count):
        raise _Unclear(
            f"it asks for {count} ranks per node, and the flags for {request.ranks_per_node}"
        )
    if count and count > MAX_PER_NODE:
        raise _Unclear(f"it asks for more than {MAX_PER_NODE} ranks per node")
    return count


def _number(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise _Unclear(f"{text!r} is not a count")
    return int(text)


def _has_accelerate_settings() -> bool:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.path.expanduser(os.environ.get("HF_HOME", f"{cache}/huggingface"))
    return os.path.exists(f"{home}/accelerate/default_config.yaml")


def _command(line: LauncherLine, request: Request) -> list[str]:
    rest = [*line.rest[:1], *line.local_rank_argument, *line.rest[1:]]
    if not line.runs_python:
        return line.before + rest
    is_module = bool(line.switches & {"m", "module"})
    return [*line.before, _python_of(line, request), *["-m"] * is_module, *rest]


def _python_of(line: LauncherLine, request: Request) -> str:
    """The one that the launcher would have started: its own."""
    if Path(line.program).name.startswith("python"):
        return line.program
    if "/" not in line.program and (line.before or request.has_own_environment):
        return "python3"
    path = f"{request.env.get('PATH', os.environ.get('PATH', ''))}:{Path(sys.executable).parent}"
    if found := shutil.which(line.program, path=path):
        with suppress(OSError), open(found, "rb") as file:
            if own := re.fullmatch(rb"#!(/\S+/python[\d.]*)\s*", file.readline(1024)):
                return os.fsdecode(own[1])
        if (beside := Path(found).absolute().with_name("python3")).exists():
            return str(beside)
    return "python3"


def _refusal(line: LauncherLine, reason: str, request: Request, nodes: int, per_node: int) -> str:
    stated_nodes, count = line.values.get("nodes", ""), line.values.get("per_node", "")
    nodes = int(stated_nodes) if nodes == 1 and stated_nodes.isdecimal() else nodes
    if (total := line.values.get("total", "")).isdecimal() and not count:
        count = str(-(-int(total) // max(nodes, 1)))
    flags = f"--nodes {nodes} " + f"--gpus {request.gpus} " * bool(request.gpus)
    flags += f"--ranks-per-node {count if count.isdecimal() else per_node}"
    flags += " --engine horovod" * line.is_mpi
    # Without the arguments, which may be secrets.
    words = ["python", *["-m"] * bool(line.switches & {"m", "module"})] * line.runs_python
    words += line.rest[: 1 if line.runs_python else 2] or ["SCRIPT"]
    return (
        f"hpcdl starts the ranks, and {line.name} would start a separate world in each. "
        f"It cannot simply be left out: {reason}. Write:\n"
        f"  hpcdl submit {flags} -- {shlex.join(words)} ..."
    )


def _refuse_in_script(command: list[str], nodes: int, per_node: int) -> None:
    if nodes * per_node == 1:
        return
    where, text = _shell_script(command)
    for name, line in launchers_in(text):
        if per_node == 1 and _JOINS_OTHER_NODES.search(line):
            continue
        raise InputError(
            f"{where} calls {name}, so each of the {nodes * per_node} ranks would start a separate "
            f"world. Write `python SCRIPT ...` in its place: hpcdl starts the ranks. "
            "If that line is not reached, add --skip-checks."
        )


def _shell_script(command: list[str]) -> tuple[str, str]:
    """Its name and its text, or nothing."""
    is_shell = bool(re.fullmatch(r"(ba|da|z|k)?sh", Path(command[0]).name))
    words = [word for word in command[is_shell:] if not word.startswith("-")][:1]
    if is_shell and any(re.fullmatch(r"-[a-z]*c", word) for word in command[1:3]):
        return "the command", "".join(words)
    with suppress(OSError):
        if words and (is_shell or "/" in words[0]) and os.path.isfile(words[0]):
            with open(words[0], errors="replace") as file:
                text = file.read(MAX_SCRIPT_BYTES)
            return words[0], text if is_shell or re.match(r"#!.*sh\b", text) else ""
    return "", ""
