description: Any LSF 10.1 cluster
scheduler: lsf
time: 1h
project_request: -P {project}
exclusive_request: -x
submit_on_stdin: true
nodes:
  request: -n {slots} -R "span[ptile={cores}]"
gpus:
  request: -gpu "num={count}"
  typed_request: -gpu "num={count}:gmodel={type}"
  cores_per_gpu: 2
memory:
  request: -R "rusage[mem={size}B]"
