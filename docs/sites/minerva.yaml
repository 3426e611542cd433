# An example of a dialect, from public documentation; never run there. Check the site's own pages.
description: Like Minerva under an older LSF
scheduler: lsf
gpus: {request: "-R rusage[ngpus_excl_p={count}]"}
memory: {scope: slot}
