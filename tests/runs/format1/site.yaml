# An example of a dialect, from public documentation; never run there. Check the site's own pages.
description: Like UCL Myriad and Young
scheduler: sge
nodes:
  parallel_environments: {smp: one-node, ppn=8: 8, mpi: fill-up}
gpus:
  request: -l gpu={count}
  typed_request: -l gpu={count} -ac allow={type}
  scope: node
memory: {request: "-l mem={size}", scope: slot}
directives: [-l tmpfs=10G]
scratch: $TMPDIR
