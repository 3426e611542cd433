from typing import Annotated

from typer import Option

from hpcdl.cli import options as o


def command(
    run: o.Run,
    nodes: Annotated[int | None, Option(help="Nodes; the other amounts are for each.")] = None,
    gpus: o.Gpus = None,
    cpu: o.Cpu = False,
    cores: o.Cores = None,
    ranks_per_node: o.RanksPerNode = None,
    mem: o.Mem = None,
    time: o.Time = None,
    queue: o.Queue = None,
    exclude: o.Exclude = None,
    grace: o.Grace = None,
    stall_timeout: o.StallTimeout = None,
    max_attempts: Annotated[int | None, Option(help="Counted afresh from now.")] = None,
    wait: o.Wait = False,
    as_json: o.Json = False,
) -> None:
    """Queue a stopped or failed run again, from its newest snapshot, at the same global batch.

    \b
    Example:
      hpcdl resume lenet --nodes 4 --time 8h
    """
    flags = dict(locals())
    from hpcdl.cli.queued import preflight, report_queued
    from hpcdl.queueing.resume import resume
    from hpcdl.runs.catalog import find_run

    given = {
        name: value for name, value in flags.items() if value is not None and value is not False
    }
    changes = {name: given[name] for name in given.keys() - {"run", "wait", "as_json"}}
    found = find_run(run)
    resume(found, changes, preflight)
    report_queued(found, [found], wait=wait, as_json=as_json)
