"""Every Hydra program imports this as it starts, so the work is loaded only when it is used."""

from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from hpcdl.runs.request import Request

# Hydra supplies the command and its values.
_NOT_FOR_HYDRA = (
    *("command", "sweep", "points", "samples", "seed", "solver", "overrides", "weights"),
    *("snapshot", "global_batch", "parallel", "keep", "stage_data"),
)


class HpcdlLauncher(Launcher):
    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._context, self._config = hydra_context, config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        from hpcdl.integrations.hydra import launch

        return launch(self._context, self._config, self._settings, job_overrides, initial_job_idx)


ConfigStore.instance().store(
    group="hydra/launcher",
    name="hpcdl",
    provider="hpcdl",
    node={
        "_target_": f"{__name__}.{HpcdlLauncher.__name__}",
        "wait": None,
        **{name: None for name in Request.__struct_fields__ if name not in _NOT_FOR_HYDRA},
    },
)
