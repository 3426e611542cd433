"""Run by job scripts that are already in a queue."""

from hpcdl.moved import forwarder
from hpcdl.queueing.recovery import main

__getattr__ = forwarder("jobs.recovery")

if __name__ == "__main__":
    main()
