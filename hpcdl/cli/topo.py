"""`hpcdl topo`"""

import json
from pathlib import Path

import click

from hpcdl.base.errors import HpcdlError
from hpcdl.base.log import warn
from hpcdl.cli import options


@click.command("topo")
@click.option(
    "--from",
    "source",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Saved output of nvidia-smi topo -m.",
)
@click.option("--pick", type=int, metavar="N", help="Choose the best N GPUs.")
@options.as_json
def command(source: Path | None, pick: int | None, as_json: bool) -> None:
    """Show how this node's GPUs are linked, and pick the best.

    \b
    Example:
      hpcdl topo --pick 4
    """
    from hpcdl.base.text import read_text
    from hpcdl.cli.tables import print_columns
    from hpcdl.launch.node.cpus import format_cpu_list
    from hpcdl.launch.node.gpus import nvidia_smi, peer_access_warning
    from hpcdl.launch.node.topology import parse_topology

    text = read_text(source, "topology file") if source else nvidia_smi("topo", "-m")
    if text is None:
        raise HpcdlError("nvidia-smi does not work here. Use a GPU node, or --from FILE.")
    topology = parse_topology(text, str(source or "nvidia-smi's output"))
    picked = topology.pick(len(topology) if pick is None else pick)
    if apart := topology.pairs_without_peer_access(picked):
        warn(peer_access_warning(apart))
    if as_json:
        print(json.dumps({"gpus": len(topology), "pick": picked, "islands": topology.islands()}))
        return
    names = [f"GPU{gpu}" for gpu in range(len(topology))]
    rows = zip(names, topology.links, topology.cpus, strict=True)
    body = [[name, *links, format_cpu_list(list(cpus))] for name, links, cpus in rows]
    print_columns([["", *names, "CPUs"], *body])
    islands = " ".join(str(island).replace(" ", "") for island in topology.islands())
    print(f"NVLink islands: {islands or 'none'}")
    print(f"Best {len(picked)}, in rank order: {','.join(map(str, picked))}")
