"""Take a deep-learning job from a laptop to any batch cluster with one command."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hpcdl.api import Layer, load_net, register_layer
    from hpcdl.jobs.api import cancel, status, submit, submit_sweep, wait
    from hpcdl.jobs.request import Request
    from hpcdl.jobs.status import Status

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
    "Request": "hpcdl.jobs.request",
    "Status": "hpcdl.jobs.status",
    "submit": "hpcdl.jobs.api",
    "submit_sweep": "hpcdl.jobs.api",
    "status": "hpcdl.jobs.api",
    "wait": "hpcdl.jobs.api",
    "cancel": "hpcdl.jobs.api",
    "Layer": "hpcdl.api",
    "load_net": "hpcdl.api",
    "register_layer": "hpcdl.api",
}


def __getattr__(name: str) -> object:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'hpcdl' has no attribute {name!r}")
    return getattr(import_module(_PUBLIC[name]), name)
