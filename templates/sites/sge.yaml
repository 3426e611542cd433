description: Any Grid Engine cluster; asks it for its complexes and parallel environments
scheduler: sge
ask_scheduler: true
time: 1h
project_request: -P {project}
exclusive_request: -l exclusive=true
nodes:
  request: -pe {pe} {slots}
  parallel_environments: {smp: one-node, mpi: fill-up}
gpus:
  request: -l gpu={count}
  typed_request: -l gpu={count} -l gpu_type={type}
  scope: slot
memory:
  request: -l h_vmem={size}
  scope: slot
