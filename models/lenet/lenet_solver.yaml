# LeNet on the 6,000 Fashion-MNIST images that ship with hpcdl. For all 60,000:
#   --set data=fashion-mnist --set max_iter=10000
net: lenet
data: fashion-mnist-sample
batch_size: 64 # per rank
shuffle: true
base_lr: 0.01
momentum: 0.9
weight_decay: 0.0005
lr_policy: inv
gamma: 0.0001
power: 0.75
max_iter: 1000
display: 100
test_interval: 250
snapshot: 500
random_seed: 1
