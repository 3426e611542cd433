net: net.prototxt
data: {train: parts, test: packed}
shuffle: true
base_lr: 0.1
momentum: 0.9
max_iter: 6
display: 1
snapshot: 2
random_seed: 1
