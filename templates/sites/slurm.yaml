description: Any Slurm cluster
scheduler: slurm
time: 1h
project_request: --account={project}
exclusive_request: --exclusive
nodes:
  request: --nodes={nodes}
gpus:
  request: --gres=gpu:{count}
  typed_request: --gres=gpu:{type}:{count}
  cores_per_gpu: 2
memory:
  request: --mem={size}
