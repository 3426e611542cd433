import json

from hpcdl.cli import options as o


def command(run: o.Run, as_json: o.Json = False) -> None:
    """Say why a run is waiting or failed, and what to do.

    \b
    Example:
      hpcdl why lenet
    """
    from dataclasses import asdict

    from hpcdl.jobs.diagnose import diagnose
    from hpcdl.jobs.status import statuses
    from hpcdl.runs.catalog import find_run

    explanation = diagnose(statuses([find_run(run)])[0])
    print(json.dumps(asdict(explanation)) if as_json else explanation)
