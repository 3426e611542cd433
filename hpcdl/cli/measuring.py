"""What `time` and `test` share: their flags for the net, and getting ranks to do the work."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from hpcdl.base.errors import HpcdlError

if TYPE_CHECKING:
    from hpcdl.bench.requests import Request

Model = Annotated[
    str | None, Option(metavar="NET", help="A .prototxt, a bundled net, or my_pkg.nets:build.")
]
SolverName = Annotated[
    str | None, Option("--solver", metavar="FILE", help="Take the net from this solver.")
]
Stages = Annotated[str, Option("--stage", metavar="A,B", help="The net's stages.")]
Level = Annotated[int | None, Option(help="The net's level.")]


def measure(
    request: "Request", *, ranks: int | None, gpu: str | None, hostfile: Path | None, engine: str
) -> dict[str, Any] | None:
    """The result; None if this process is itself one of several ranks, and not the first."""
    import tempfile

    import msgspec

    from hpcdl.cli.ranks import start_ranks
    from hpcdl.rank.environment import launched_position
    from hpcdl.runs.files import read_json

    if launched_position():
        import torch

        from hpcdl.bench.perform import perform

        gpus = max(torch.cuda.device_count(), 1) if gpu else 0
        return perform(request, engine=engine, gpus=gpus)
    # Other nodes see the working directory, but not this one's /tmp.
    with tempfile.TemporaryDirectory(prefix=".hpcdl-", dir="." if hostfile else None) as name:
        asked, answered = (Path(name).absolute() / file for file in ("request.json", "result.json"))
        asked.write_bytes(msgspec.json.encode(request))
        command = [sys.executable, "-m", "hpcdl.bench", str(asked), str(answered)]
        start_ranks(command, ranks=ranks, gpu=gpu, hostfile=hostfile, engine=engine)
        if (result := read_json(answered)) is None:
            raise HpcdlError("rank 0 left no result. Work in a folder that all hosts share.")
    del result["format"]
    return result
