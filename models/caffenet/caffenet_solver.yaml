# ImageNet, packed at 256x256 with `hpcdl data pack`. The rates suit a global batch of 256.
net: caffenet
data: {train: ilsvrc12_train_lmdb, test: ilsvrc12_val_lmdb}
batch_size: 256  # per rank
shuffle: true
base_lr: 0.01
momentum: 0.9
weight_decay: 0.0005
lr_policy: step
gamma: 0.1
stepsize: 100000
max_iter: 450000
display: 20
test_interval: 5000
test_initialization: false
snapshot: 10000
random_seed: 1
