# An example of a dialect, from public documentation; never run there. Check the site's own pages.
description: Like Sheffield's Stanage
scheduler: slurm
gpus: {queue: gpu, qos: gpu}
