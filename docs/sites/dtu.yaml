# An example of a dialect, from public documentation; never run there. Check the site's own pages.
description: Like DTU's LSF cluster, where the queue chooses the GPU
scheduler: lsf
gpus:
  request: -gpu "num={count}:mode=exclusive_process"
  queue_by_type: {v100: gpuv100, a100: gpua100}
  queue: gpuv100
