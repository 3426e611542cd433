import json

from hpcdl.cli import options as o


def command(run: o.Run, as_json: o.Json = False) -> None:
    """Say why a run is waiting or failed, and what to do.

    \b
    Example:
      hpcdl why lenet
    """
    from dataclasses import asdict

    from hpcdl.monitor.status import statuses
    from hpcdl.monitor.why import diagnose
    from hpcdl.runs.catalog import find_run

    explanation = diagnose(statuses([find_run(run)])[0])
    print(json.dumps(asdict(explanation)) if as_json else explanation)
