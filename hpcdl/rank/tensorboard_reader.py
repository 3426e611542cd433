"""Run as a file, by any Python that has TensorBoard: reads event files as they grow.

It answers each line of JSON, a list of paths, with the new [path, time, step, tag, value]s.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from typing import Any

_MOST_SCALARS = 20_000  # in one answer


def main() -> None:
    os.nice(10)
    sys.modules["tensorboard.compat.notf"] = type(sys)("notf")  # spares importing TensorFlow
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    loaders: dict[str, Any] = {}
    for line in sys.stdin:
        found: list[list[Any]] = []
        for path in filter(os.path.isfile, json.loads(line)):
            if path not in loaders:
                loaders[path] = LegacyEventFileLoader(path)
            for event in loaders[path].Load() if len(found) < _MOST_SCALARS else ():
                found += ([path, event.wall_time, event.step, *pair] for pair in _scalars(event))
                if len(found) >= _MOST_SCALARS:
                    break
        print(json.dumps(found), flush=True)


def _scalars(event: Any) -> Iterator[tuple[str, float]]:
    from tensorboard.util.tensor_util import make_ndarray

    for value in event.summary.value:
        if value.HasField("simple_value"):
            yield value.tag, float(f"{value.simple_value:.7g}")  # it was kept in 32 bits
        elif value.metadata.plugin_data.plugin_name == "scalars":
            yield value.tag, make_ndarray(value.tensor).item()


if __name__ == "__main__":
    sys.path[:] = [one for one in sys.path if one != os.path.dirname(os.path.realpath(__file__))]
    main()
