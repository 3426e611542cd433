"""Run by submitit jobs that are already in a queue."""

import sys

from hpcdl.integrations.submitit_plugin import run_task
from hpcdl.moved import forwarder

__getattr__ = forwarder("jobs.submitit_plugin")

if __name__ == "__main__":
    run_task(*sys.argv[1:])
