"""A Horovod script that takes 3 s to save once it is told to stop, and needs MPI until the end."""

import os
import time

import horovod.torch as hvd
import torch

from hpcdl import walltime

hvd.init()
print("working")
while os.environ["HPCDL_ATTEMPT"] == "1":
    if walltime.should_stop():
        time.sleep(3)
        print(f"saved with {hvd.allreduce(torch.ones(1), op=hvd.Sum).item():.0f} ranks")
        walltime.requeue()
    time.sleep(0.05)
