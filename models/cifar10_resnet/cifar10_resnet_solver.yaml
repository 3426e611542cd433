# Get the data first: hpcdl data get cifar10
net: cifar10_resnet
data: cifar10
batch_size: 128 # per rank
shuffle: true
transform: {resize: 36, crop_size: 32, mirror: true, mean_values: [125, 123, 114]}
base_lr: 0.1
lr_scaling: linear
lr_policy: cosine
momentum: 0.9
weight_decay: 0.0005
epochs: 160
display: 100
test_interval: 2000
test_initialization: false
snapshot: 10000
random_seed: 1
