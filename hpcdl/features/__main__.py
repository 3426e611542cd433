"""`python -m hpcdl.features TASK RESULT`: a rank of `hpcdl features`."""

import sys
from pathlib import Path

import msgspec

from hpcdl.base.errors import reported_errors
from hpcdl.features.extraction import extract
from hpcdl.features.planning import Extraction
from hpcdl.runs.files import write_json

if __name__ == "__main__":
    with reported_errors():
        task_file, result_file = map(Path, sys.argv[1:])
        if extract(msgspec.json.decode(task_file.read_bytes(), type=Extraction)):
            write_json(result_file, {})
