"""From connected agents to running ranks: prepare each node, run --before, start the ranks."""

import os
import shutil
from pathlib import Path

from hpcdl.base.errors import HpcdlError
from hpcdl.launch.channel import Message
from hpcdl.launch.environment import NARROWING, rank_variables_of, shared_environment
from hpcdl.launch.node.agent import BEFORE
from hpcdl.launch.node.cpus import format_cpu_list
from hpcdl.launch.spec import LaunchSpec
from hpcdl.launch.supervisor.connections import Agents
from hpcdl.launch.supervisor.output import Output
from hpcdl.rank.environment import RUN_DIR, SCRATCH, TERMINAL


class Startup:
    def __init__(
        self, spec: LaunchSpec, agents: Agents, output: Output, variables: dict[str, str]
    ) -> None:
        self._spec, self._agents, self._output = spec, agents, output
        self._variables = variables
        self._leads = [agents.of_rank(node.ranks[0]) for node in spec.nodes]
        self._prepared: dict[int, Message] = {}
        self._ready: set[int] = set()
        self.ranks_started = False

    def prepare_nodes(self) -> None:
        spec, site = self._spec, self._spec.site
        self._agents.broadcast("environment", variables=shared_environment(), unset=NARROWING)
        hardware = [self._agents.hardware[lead] for lead in self._leads]
        in_job = spec.scheduler.name != "local"
        for group, (lead, node) in enumerate(zip(self._leads, spec.nodes, strict=True)):
            own = hardware[group]
            self._agents.channels[lead].send(
                "prepare",
                ranks=len(node.ranks),
                cores=node.cores,
                machine_share=(hardware[:group].count(own), hardware.count(own)),
                gpus=node.gpus,
                gpu_options={
                    "indices": spec.gpu_indices,
                    "find_granted": site.gpus.find_granted,
                    "reverse_order": site.gpus.reverse_order,
                    "in_job": in_job,
                },
                hide_gpus=spec.hide_gpus,
                interface=site.interface,
                scratch=site.scratch,
                archive=spec.archive and str(spec.archive),
            )

    def node_is_prepared(self, lead: int, prepared: Message) -> None:
        self._prepared[lead] = prepared
        group = self._leads.index(lead)
        for warning in prepared["warnings"]:
            self._output.say(f"warning: {self._spec.nodes[group].host.name}: {warning}")
        if script := self._spec.before:
            has_interpreter = os.access(script, os.X_OK) and script.read_bytes()[:2] == b"#!"
            command = [str(script)] if has_interpreter else ["bash", str(script)]
            variables = {"GROUP_RANK": str(group), "NODE_RANK": str(group)}
            self._start(lead, BEFORE, command, prepared["environment"] | variables, [])
        else:
            self.node_is_ready(lead)

    def node_is_ready(self, lead: int) -> None:
        self._ready.add(lead)
        if len(self._ready) == len(self._leads):
            self._start_ranks()

    def _start_ranks(self) -> None:
        first = self._prepared[self._leads[0]]
        rendezvous = {"MASTER_ADDR": first["address"], "MASTER_PORT": str(first["port"])}
        if self._output.is_live_terminal:
            rendezvous[TERMINAL] = str(os.get_terminal_size(2).columns or 80)
        for group, (lead, node) in enumerate(zip(self._leads, self._spec.nodes, strict=True)):
            prepared = self._prepared[lead]
            gpus = prepared["environment"].get("CUDA_VISIBLE_DEVICES")
            command = self._in_container(prepared["environment"]) + self._spec.command
            places = zip(node.ranks, prepared["cpus"], prepared["threads"], strict=True)
            for rank, cpus, threads in places:
                variables = rank_variables_of(node, group, rank, threads)
                variables |= rendezvous | prepared["environment"]
                self._start(self._agents.of_rank(rank), rank, command, variables, cpus)
                where = f"CPUs {format_cpu_list(cpus)}" + (f", GPUs {gpus}" if gpus else "")
                self._output.say(f"rank {rank} on {node.host.name}: {where}", quietly=True)
        self.ranks_started = True

    def _start(
        self, agent: int, rank: int, command: list[str], variables: dict[str, str], cpus: list[int]
    ) -> None:
        environment = self._variables | variables | self._spec.environment
        if channel := self._agents.channels.get(agent):
            cwd = self._spec.cwd or os.getcwd()
            channel.send(
                "start", rank=rank, command=command, environment=environment, cwd=cwd, cpus=cpus
            )

    def _in_container(self, node_variables: dict[str, str]) -> list[str]:
        if not (image := self._spec.container):
            return []
        if not (runtime := shutil.which("apptainer") or shutil.which("singularity")):
            raise HpcdlError("--container needs apptainer on the job's PATH. Try --module.")
        folders = [os.getcwd(), self._variables[RUN_DIR], node_variables[SCRATCH]]
        binds = [word for folder in dict.fromkeys(folders) for word in ("--bind", folder)]
        gpus = ["--nv"] if node_variables.get("CUDA_VISIBLE_DEVICES") else []
        # Without --no-eval the container's start-up shell expands $(...) in variables.
        return [Path(runtime).name, "exec", "--no-eval", *gpus, *binds, "--pwd", os.getcwd(), image]
