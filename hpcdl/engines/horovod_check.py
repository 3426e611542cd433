"""Run under mpirun by `hpcdl setup horovod`: each collective, with a known answer."""

from importlib.metadata import version

import torch

from hpcdl.base.errors import HpcdlError, reported_errors
from hpcdl.engines.join import joined


def main() -> None:
    with reported_errors(), joined("horovod") as engine:
        ranks = list(range(engine.size))
        ones = [1] * engine.size
        mine = torch.full((engine.size,), float(engine.rank))
        answers = (
            engine.gather_numbers(engine.rank),
            engine.all_to_all(mine, ones, ones).tolist(),
            engine.share(ranks if engine.rank == 0 else None),
        )
        if any(answer != ranks for answer in answers):
            raise HpcdlError(f"Horovod's collectives gave {answers}, where each must be {ranks}.")
        if engine.rank == 0:
            built = f"Horovod {version('horovod')} works on {engine.size} ranks"
            print(f"{built} with torch {torch.__version__}.")


if __name__ == "__main__":
    main()
