# Get the data first: hpcdl data get cifar10
net: cifar10_quick
data: cifar10
batch_size: 100 # per rank
shuffle: true
base_lr: 0.001
momentum: 0.9
weight_decay: 0.004
lr_policy: multistep
gamma: 0.1
stepvalue: [4000]
max_iter: 5000
display: 100
test_interval: 500
snapshot: 1000
random_seed: 1
