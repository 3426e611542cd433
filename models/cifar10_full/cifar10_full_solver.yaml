# Get the data first: hpcdl data get cifar10
net: cifar10_full
data: cifar10
batch_size: 100 # per rank
shuffle: true
base_lr: 0.001
momentum: 0.9
weight_decay: 0.004
lr_policy: multistep
gamma: 0.1
stepvalue: [60000, 65000]
max_iter: 70000
display: 200
test_interval: 1000
snapshot: 10000
random_seed: 1
