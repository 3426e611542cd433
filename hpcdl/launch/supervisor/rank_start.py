"""From connected agents to running ranks: prepare each node, run --before, start the ranks."""

import os
import shutil
from pathlib import Path

from hpcdl.base.errors import HpcdlError
from hpcdl.base.own_python import without_working_folder
from hpcdl.launch.context import Context
from hpcdl.launch.environment import job_variables, rank_variables_of
from hpcdl.launch.messages import (
    BEFORE,
    GpuOrder,
    NodePrepared,
    PrepareNode,
    SetEnvironment,
    StartRank,
)
from hpcdl.launch.node.cpus import format_cpu_list
from hpcdl.launch.supervisor.connections import Connections
from hpcdl.launch.supervisor.output import Output
from hpcdl.rank.environment import RUN_DIR, SCRATCH, TERMINAL
from hpcdl.schedulers import variables as reach


class RankStart:
    def __init__(self, context: Context, agents: Connections, output: Output) -> None:
        self._job, self._slice = context.job, context.slice
        self._agents, self._output = agents, output
        self._variables = job_variables(context)
        self._leads = [agents.of_rank(node.ranks[0]) for node in context.slice.nodes]
        self._prepared: dict[int, NodePrepared] = {}
        self._ready: set[int] = set()
        self.ranks_started = False

    def prepare_nodes(self) -> None:
        part, site = self._slice, self._job.site
        shared = reach.for_other_nodes(part.environment)
        self._agents.broadcast(SetEnvironment(shared, reach.not_for_ranks(shared)))
        hardware = [self._agents.hardware[lead] for lead in self._leads]
        for group, (lead, node) in enumerate(zip(self._leads, part.nodes, strict=True)):
            own = hardware[group]
            gpus = GpuOrder(
                count=node.gpus,
                indices=part.gpu_indices,
                request=site.gpus.request,
                find_granted=site.gpus.find_granted,
                reverse_order=site.gpus.reverse_order,
                in_job=part.scheduler.has_queue,
                hide_others=part.hide_gpus,
            )
            order = PrepareNode(
                ranks=len(node.ranks),
                cores=node.cores,
                machine_share=(hardware[:group].count(own), hardware.count(own)),
                gpus=gpus,
                interface=site.interface,
                scratch=site.scratch,
                archive=self._job.request.archive,
            )
            self._agents.channels[lead].send(order)

    def node_is_prepared(self, lead: int, prepared: NodePrepared) -> None:
        self._prepared[lead] = prepared
        group = self._leads.index(lead)
        for warning in prepared.warnings:
            self._output.say(f"warning: {self._slice.nodes[group].host.name}: {warning}")
        if script := self._job.request.before:
            has_interpreter = os.access(script, os.X_OK) and Path(script).read_bytes()[:2] == b"#!"
            command = [script] if has_interpreter else ["bash", script]
            variables = {"GROUP_RANK": str(group), "NODE_RANK": str(group)}
            self._start(lead, BEFORE, command, prepared.environment | variables, [])
        else:
            self.node_is_ready(lead)

    def node_is_ready(self, lead: int) -> None:
        self._ready.add(lead)
        if len(self._ready) == len(self._leads):
            self._start_ranks()

    def _start_ranks(self) -> None:
        job = self._job
        program = without_working_folder(job.command) if job.is_builtin else job.command
        first = self._prepared[self._leads[0]]
        rendezvous = {"MASTER_ADDR": first.address, "MASTER_PORT": str(first.port)}
        if width := self._output.terminal_width:
            rendezvous[TERMINAL] = str(width)
        for group, (lead, node) in enumerate(zip(self._leads, self._slice.nodes, strict=True)):
            prepared = self._prepared[lead]
            gpus, command = ",".join(prepared.gpus), self._in_container(prepared) + program
            places = zip(node.ranks, prepared.cpus, prepared.threads, strict=True)
            for rank, cpus, threads in places:
                variables = rank_variables_of(node, group, rank, threads, self._slice.environment)
                variables |= rendezvous | prepared.environment
                self._start(self._agents.of_rank(rank), rank, command, variables, cpus)
                where = f"CPUs {format_cpu_list(cpus)}" + (f", GPUs {gpus}" if gpus else "")
                self._output.say(f"rank {rank} on {node.host.name}: {where}", quietly=True)
        self.ranks_started = True

    def _start(
        self, agent: int, rank: int, command: list[str], variables: dict[str, str], cpus: list[int]
    ) -> None:
        environment = self._variables | variables | self._job.request.env
        environment = reach.undoable(environment, self._slice.environment)
        if channel := self._agents.channels.get(agent):
            cwd = self._slice.cwd
            channel.send(
                StartRank(rank=rank, command=command, environment=environment, cwd=cwd, cpus=cpus)
            )

    def _in_container(self, node: NodePrepared) -> list[str]:
        if not (image := self._job.request.container):
            return []
        cwd, path = self._slice.cwd, self._slice.environment.get("PATH")
        found = (name for name in ("apptainer", "singularity") if shutil.which(name, path=path))
        if not (runtime := next(found, None)):
            raise HpcdlError("--container needs apptainer on the job's PATH. Try --module.")
        folders = [cwd, self._variables[RUN_DIR], node.environment[SCRATCH]]
        binds = [word for folder in dict.fromkeys(folders) for word in ("--bind", folder)]
        # Without --no-eval the container's start-up shell expands $(...) in variables.
        return [runtime, "exec", "--no-eval", *node.container_flags, *binds, "--pwd", cwd, image]
