"""Take a deep-learning job from a laptop to any batch cluster with one command."""

from typing import TYPE_CHECKING

from hpcdl import api, moved

if TYPE_CHECKING:
    from hpcdl.api import *  # noqa: F403

__version__ = "0.1.0"

__all__ = api.__all__

moved.install()


def __getattr__(name: str) -> object:
    return api.__getattr__(name)
