"""Take a deep-learning job from a laptop to any batch cluster with one command."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hpcdl.api.jobs import cancel, status, submit, submit_sweep, wait
    from hpcdl.api.nets import Layer, load_net, register_layer
    from hpcdl.monitor.status import Status
    from hpcdl.runs.request import Request

__all__ = [
    "Layer",
    "Request",
    "Status",
    "cancel",
    "load_net",
    "register_layer",
    "status",
    "submit",
    "submit_sweep",
    "wait",
]

# Loaded on first use: every command imports this file, and most need no torch.
_PUBLIC = {
    "Request": "hpcdl.runs.request",
    "Status": "hpcdl.monitor.status",
    "submit": "hpcdl.api.jobs",
    "submit_sweep": "hpcdl.api.jobs",
    "status": "hpcdl.api.jobs",
    "wait": "hpcdl.api.jobs",
    "cancel": "hpcdl.api.jobs",
    "Layer": "hpcdl.api.nets",
    "load_net": "hpcdl.api.nets",
    "register_layer": "hpcdl.api.nets",
}


def __getattr__(name: str) -> object:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'hpcdl' has no attribute {name!r}")
    return getattr(import_module(_PUBLIC[name]), name)
