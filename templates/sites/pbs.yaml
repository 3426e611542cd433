description: Any PBS Pro or OpenPBS cluster; asks it for its queues and nodes
scheduler: pbs
ask_scheduler: true
time: 1h
project_request: -A {project}
exclusive_request: ":exclhost"  # joins place=scatter
spare_jobs: 4
nodes:
  request: -l select={nodes}:ncpus={cores}
# These join the select statement.
gpus:
  request: ":ngpus={count}"
memory:
  request: ":mem={size}B"
  follows_cores: true  # the cgroups hook gives 256 MB to a job that names none
