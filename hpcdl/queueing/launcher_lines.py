"""Reading another launcher's command line: how many ranks it asks for, and what they run."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hpcdl.schedulers.registry import SCHEDULERS

# Each launcher's options by what they mean, without their dashes. Those under "skipped" have a
# value that hpcdl settles itself, and "switches" have none. Any other leaves the meaning unclear.
_TORCH = {
    "per_node": "nproc_per_node",
    "nodes": "nnodes",
    "restarts": "max_restarts",
    "skipped": "node_rank master_addr master_port rdzv_backend rdzv_endpoint rdzv_id rdzv_conf "
    "monitor_interval start_method role log_dir redirects r tee t local_addr local_ranks_filter",
    "switches": "standalone m module no_python use_env",
}
_ACCELERATE = {
    "total": "num_processes",
    "nodes": "num_machines",
    "restarts": "max_restarts",
    "precision": "mixed_precision",
    "skipped": "machine_rank main_process_ip main_process_port rdzv_backend rdzv_conf role tee t "
    "monitor_interval num_cpu_threads_per_process",
    "switches": "multi_gpu cpu m module no_python same_network quiet q",
}
_DEEPSPEED = {
    "per_node": "num_gpus num_accelerators",
    "nodes": "num_nodes",
    "skipped": "master_port master_addr hostfile H launcher node_rank",
    "switches": "module no_python no_local_rank no_ssh no_ssh_check force_multi",
}
_HOROVOD = {
    "total": "np num_proc",
    "skipped": "H hosts hostfile start_timeout p",
    "switches": "mpi",
}
_MPI = {
    "total": "np n c",
    "per_node": "npernode N ppn",
    "variable": "x",
    "skipped": "H host hosts hostfile machinefile f bind_to",
    "switches": "allow_run_as_root oversubscribe tag_output",
}
_TASKS = {
    "total": "n ntasks",
    "per_node": "ntasks_per_node",
    "nodes": "N nodes",
    "skipped": "c cpus_per_task cpu_bind",
    "switches": "u unbuffered l label K kill_on_bad_exit",
}
_OPTIONS = {
    **dict.fromkeys(("torchrun", "torch.distributed.run", "torch.distributed.launch"), _TORCH),
    **dict.fromkeys(("accelerate", "accelerate-launch", "accelerate.commands.launch"), _ACCELERATE),
    **dict.fromkeys(("deepspeed", "deepspeed.launcher.runner"), _DEEPSPEED),
    "horovodrun": _HOROVOD,
    **dict.fromkeys(("mpirun", "mpiexec", "mpiexec.hydra", "mpirun.openmpi"), _MPI),
    **{name: _TASKS for one in SCHEDULERS.values() for name in one.task_launchers},
}
# These run the rest of their line, so a launcher may stand further on.
_WRAPPERS = "env uv poetry pixi pdm pipenv conda mamba micromamba timeout time nice nohup stdbuf"
_PYTHON = re.compile(r"python[\d.]*")


@dataclass(kw_only=True)
class LauncherLine:
    name: str
    program: str  # as it was typed, or the Python that runs it as a module
    before: list[str]
    rest: list[str] = field(default_factory=list)
    values: dict[str, str] = field(default_factory=dict)  # by meaning
    switches: set[str] = field(default_factory=set)
    variables: dict[str, str] = field(default_factory=dict)
    unknown: str | None = None  # the first such option

    @property
    def runs_python(self) -> bool:
        """Whether it takes a script, and not a whole command."""
        is_python_s = _OPTIONS[self.name] in (_TORCH, _ACCELERATE, _DEEPSPEED)
        return is_python_s and "no_python" not in self.switches

    @property
    def is_mpi(self) -> bool:
        return _OPTIONS[self.name] in (_HOROVOD, _MPI)

    @property
    def is_scheduler_s(self) -> bool:
        return _OPTIONS[self.name] is _TASKS

    @property
    def local_rank_argument(self) -> list[str]:
        if _OPTIONS[self.name] is _DEEPSPEED and "no_local_rank" not in self.switches:
            return ["--local_rank={LOCAL_RANK}"]
        is_old = self.name == "torch.distributed.launch" and "use_env" not in self.switches
        return ["--local-rank={LOCAL_RANK}"] * is_old


def launcher_line(command: Sequence[str]) -> LauncherLine | None:
    is_wrapped = Path(command[0]).name in _WRAPPERS.split()
    for start in range(len(command) if is_wrapped else 1):
        words, name = list(command[start + 1 :]), Path(command[start]).name
        is_python = bool(_PYTHON.fullmatch(name))
        if is_python:
            while words[:1] in (["-u"], ["-O"], ["-B"]):
                del words[0]
            name, words = ("".join(words[1:2]), words[2:]) if words[:1] == ["-m"] else ("", [])
        if name == "accelerate" and words[:1] != ["launch"]:
            return None
        if name in _OPTIONS:
            line = LauncherLine(name=name, program=command[start], before=list(command[:start]))
            _read_options(line, words[name == "accelerate" :])
            return line
        if is_python or name.endswith((".py", ".sh")):  # the rest are its arguments
            return None
    return None


def launchers_in(script: str) -> Iterator[tuple[str, str]]:
    """Each that a shell script starts, with its line."""
    names = "|".join(re.escape(name) for name in _OPTIONS).replace(
        "accelerate|", r"accelerate +launch|"
    )
    start = r"(?:^|[;&|(]|\b(?:exec|then|do|else|run|time)\s|\s-m\s)"
    called = re.compile(rf"{start}\s*(?:\w+=\S*\s+)*(?:[\w./-]*/)?({names})(?=\s)")
    for line in script.replace("\\\n", " ").splitlines():
        code = re.sub(r"(^|\s)#.*|\becho\s[^;&|]*", "", line[:4096])
        if found := called.search(code):
            yield found[1], code.strip()


def _read_options(line: LauncherLine, words: list[str]) -> None:
    meanings = {name: kind for kind, names in _OPTIONS[line.name].items() for name in names.split()}
    while words and words[0].startswith("-"):
        if (typed := words.pop(0)) == "--":
            break
        option, has_value, value = typed.partition("=")
        if line.is_scheduler_s and re.fullmatch(r"-[nNc]\d+", typed):
            option, has_value, value = typed[:2], "=", typed[2:]
        name = option.lstrip("-").replace("-", "_")
        if (kind := meanings.get(name)) is None:
            line.unknown = line.unknown or option
            while words and not (words[0].startswith("-") or _starts_command(words[0])):
                del words[0]
        elif kind == "switches":
            line.switches.add(name)
        else:
            value = value if has_value else words.pop(0) if words else ""
            line.values[kind] = value
            if kind == "variable" and "=" in value:
                line.variables.update([value.partition("=")[::2]])
    line.rest = words


def _starts_command(word: str) -> bool:
    name = Path(word).name
    return name.endswith((".py", ".sh")) or name in _OPTIONS or bool(_PYTHON.fullmatch(name))
