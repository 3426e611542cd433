# An example of a dialect, from public documentation; never run there. Check the site's own pages.
description: Like Summit (retired), with whole nodes and a launch node
scheduler: lsf
submit_on_stdin: false
launcher: jsrun
nodes: {request: "-nnodes {nodes}", whole: true, first_is_launch_node: true}
gpus: {scope: implied}
memory: {scope: implied}
