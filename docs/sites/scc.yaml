# An example of a dialect, from public documentation; never run there. Check the site's own pages.
description: Like Boston University's SCC
scheduler: sge
gpus:
  request: -l gpus={count}
  typed_request: -l gpus={count} -l gpu_type={type}
  scope: slot
  fractional: true
