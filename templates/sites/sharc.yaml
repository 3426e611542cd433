description: Sheffield ShARC (Grid Engine, retired), the model for the labs
scheduler: sge
ask_scheduler: true  # for the nodes' shape and the parallel environments
project: rse-training
queue: rse-training.q
gpus:
  request: -l gpu={count}
  scope: slot
  modules: [libs/CUDA]
memory:
  request: -l rmem={size}
  scope: slot
