# LeNet on the Fashion-MNIST sample that ships with hpcdl.
net: lenet
data: fashion-mnist-sample
batch_size: 64  # per rank
shuffle: true
base_lr: 0.02
momentum: 0.9
weight_decay: 0.0005
lr_policy: poly
power: 1
max_iter: 1000
display: 100
test_interval: 250
snapshot: 500
random_seed: 1
