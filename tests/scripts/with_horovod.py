"""A plain Horovod script, which knows nothing of hpcdl."""

import horovod.torch as hvd
import torch

hvd.init()
total = hvd.allreduce(torch.tensor([hvd.rank() + 1.0]), op=hvd.Sum).item()
print(f"sum {total:.0f} over {hvd.size()}")
