"""The programs that put agents on the nodes."""

from hpcdl.moved import named_forwarder

__getattr__ = named_forwarder(uses_mpirun="launch.starters.commands")
