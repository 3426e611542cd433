"""On every node: the agent that places, starts and ends the ranks."""

from hpcdl.moved import named_forwarder

__getattr__ = named_forwarder(
    prepare_node="launch.node.preparation", unpack_archive="launch.node.staging"
)
