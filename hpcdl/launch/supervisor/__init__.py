"""On the first node: admit the agents, watch the ranks, decide how the attempt ended."""

from hpcdl.moved import named_forwarder

__getattr__ = named_forwarder(Supervisor="launch.supervisor.loop")
