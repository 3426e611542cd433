# An example of a dialect, from public documentation; never run there. Check the site's own pages.
description: Like Polaris, whose GPUs are numbered against its CPUs
scheduler: pbs
queue: prod
queues:
  debug: {max_nodes: 2, max_time: 1h}
  prod: {min_nodes: 10}
nodes: {request: "-l select={nodes}:system=polaris", whole: true, gpus: 4}
gpus: {scope: implied, reverse_order: true}
memory: {scope: implied}
directives: [-l filesystems=home]
