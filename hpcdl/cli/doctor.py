"""`hpcdl doctor`"""

import json

import click

from hpcdl.base.errors import HpcdlError
from hpcdl.cli import options
from hpcdl.cli.tables import print_columns


@click.command("doctor")
@options.site
@options.as_json
def command(site: str | None, as_json: bool) -> None:
    """Check this machine. As a job, test every node's speed and links, and name a slow one.

    \b
    Example:
      hpcdl doctor
      hpcdl submit --nodes 8 --cpu --time 10m --wait -- hpcdl doctor
    """
    from hpcdl.api.ranks import own_position

    position = own_position()
    if position and position.size > 1:
        _examine_allocation(as_json)
    else:
        _examine_machine(site, as_json)


def _examine_machine(site: str | None, as_json: bool) -> None:
    from dataclasses import asdict, astuple

    from hpcdl.monitor.doctor import examine

    findings = list(examine(site))
    if as_json:
        print(json.dumps({"checks": [asdict(finding) for finding in findings]}))
    else:
        print_columns([astuple(finding) for finding in findings])
    if problems := [finding.check for finding in findings if finding.level == "problem"]:
        raise HpcdlError(f"there is a problem with: {', '.join(problems)}.")


def _examine_allocation(as_json: bool) -> None:
    from dataclasses import asdict

    from hpcdl.bench.network import examine_ranks
    from hpcdl.engines.join import granted_gpus, joined

    with joined(gpus=granted_gpus() or 0) as engine:
        report = examine_ranks(engine)
    if engine.rank != 0:
        return
    if as_json:
        print(json.dumps(asdict(report)))
    else:
        rows = [
            (one.rank, one.host, f"{one.gflops:.0f}", f"{one.link_mb_per_second or 0:.1f}")
            for one in report.ranks
        ]
        print_columns([("RANK", "HOST", "GFLOP/S", "LINK MB/S"), *rows])
        print(
            f"allreduce on {engine.name}: {report.allreduce_mb_per_second:.1f} MB/s, "
            f"latency {report.latency_ms:.2f} ms"
        )
    if report.problems:
        raise HpcdlError(f"{'; '.join(report.problems)}. Avoid it with --exclude.")
