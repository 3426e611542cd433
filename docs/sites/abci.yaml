# An example of a dialect, from public documentation; never run there. Check the site's own pages.
description: Like ABCI in 2021, where a job asks for bundles
scheduler: sge
project_request: ""
submit_arguments: [-g, "{project}"]
nodes: {request: "-l rt_F={nodes}", whole: true}
gpus: {scope: implied}
memory: {scope: implied}
hosts_variable: SGE_JOB_HOSTLIST
launcher: ssh
