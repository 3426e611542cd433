"""Where the modules of earlier releases went. Programs that import them keep working."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each old module's names are looked up in these, in order.
HOMES = {
    **{f"config.{name}": f"base.{name}" for name in ("bundled", "documents", "text", "units")},
    **{
        f"config.{name}": f"config.caffe.{name.removeprefix('caffe_')}"
        for name in (
            *("caffe_fields", "caffe_schema", "layer_checks", "layer_types", "prototxt"),
            *("net", "net_data", "net_inputs", "net_upgrade"),
        )
    },
    "config.catalog": "config.lookup",
    "config.site": "sites.profile",
    "config.site_files": "sites.files",
    "errors": "base.errors base.log",
    **{
        f"jobs.{name}": f"queueing.{name}"
        for name in (
            "checks",
            "prepare",
            "recovery",
            "resume",
            "script",
            "stage",
            "sweep",
            "training",
        )
    },
    "jobs.allocation": "launch.allocation",
    "jobs.api": "api.jobs queueing.dry_run",
    "jobs.attempt": "api.in_job",
    "jobs.control": "monitor.watch queueing.cancel",
    "jobs.diagnose": "monitor.why",
    "jobs.doctor": "monitor.doctor",
    "jobs.foreground": "queueing.foreground",
    "jobs.foreign": "api.under_launcher",
    "jobs.job": "runs.record",
    "jobs.quoting": "base.quoting",
    "jobs.request": "runs.request",
    "jobs.resources": "queueing.resources runs.record",
    "jobs.submit": "queueing.submit queueing.handover queueing.dry_run",
    "jobs.sites": "schedulers.site_choice",
    "jobs.spark": "api.spark",
    "jobs.status": "monitor.status",
    "jobs.submitit_plugin": "integrations.submitit_plugin",
    "jobs.why": "monitor.explanations",
    **{
        f"launch.{name}": f"launch.node.{name}"
        for name in ("agent", "claims", "cpus", "gpus", "topology")
    },
    **{
        f"launch.{name}": f"launch.starters.{name}"
        for name in ("loopback", "spark", "spark_application")
    },
    "launch.process": "launch.node.process base.processes",
    "launch.agents": "launch.supervisor.connections",
    "launch.blame": "launch.supervisor.failures",
    "launch.guard": "launch.node.guard base.processes",
    "launch.layout": "launch.placement",
    "launch.output": "launch.supervisor.output",
    "launch.spec": "launch.placement launch.supervisor.stopping",
    "launch.startup": "launch.supervisor.rank_start",
    "launch.stopping": "launch.supervisor.stopping",
    "probe": "data.shapes",
    "report": "dashboard",
    **{
        f"report.{name}": f"dashboard.{name}"
        for name in ("app", "board", "curves", "export", "page", "views")
    },
    **{
        f"report.{name}": f"studies.{name}"
        for name in (
            "predict",
            "predict_link",
            "predict_net",
            "predict_step",
            "scaling",
            "scaling_table",
        )
    },
    "report.dashboard": "dashboard.server",
    "report.progress": "monitor.progress",
    "runs.rank": "rank.environment",
    "train.classifier": "features.classifier",
    "train.feature_files": "features.tables",
    "train.features": "features.extraction",
    "train.feeds": "train.data_layers",
}
RENAMED = {"diagnose": "explain", "Agents": "Connections", "Startup": "RankStart"}


def named_forwarder(**homes: str) -> Callable[[str], object]:
    """The `__getattr__` of a package that was once a module, and had these names."""

    def find(name: str) -> object:
        if name not in homes:
            raise AttributeError(name)
        return getattr(import_module(f"hpcdl.{homes[name]}"), name)

    return find


def forwarder(old: str) -> Callable[[str], object]:
    """A module's `__getattr__`, for the name that the module had."""

    def find(name: str) -> object:
        if f"{old}.{name}" in HOMES:
            return import_module(f"hpcdl.{old}.{name}")
        homes = [import_module(f"hpcdl.{home}") for home in HOMES[old].split()]
        if name == "__all__":
            return [one for home in homes for one in vars(home) if not one.startswith("_")]
        for wanted in () if name.startswith("__") else (name, RENAMED.get(name, name)):
            for home in (home for home in homes if hasattr(home, wanted)):
                return getattr(home, wanted)
        raise AttributeError(f"module 'hpcdl.{old}' has no attribute {name!r}")

    return find


class _Importer:
    """The last to be asked, so it only sees names for which there is no file."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        old = name.removeprefix("hpcdl.")
        if old == name or old not in HOMES:
            return None
        return ModuleSpec(name, self, is_package=old == "report")  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """The usual kind."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = forwarder(module.__name__.removeprefix("hpcdl."))


def install() -> None:
    sys.meta_path.append(_Importer())
