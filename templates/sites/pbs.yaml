description: Any PBS Pro or OpenPBS cluster
scheduler: pbs
time: 1h
project_request: -A {project}
exclusive_request: ":excl"  # joins place=scatter
nodes:
  request: -l select={nodes}:ncpus={cores}
# These join the select statement.
gpus:
  request: ":ngpus={count}"
  cores_per_gpu: 2
memory:
  request: ":mem={size}B"
