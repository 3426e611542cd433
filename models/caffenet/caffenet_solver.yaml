# The ImageNet schedule, for an effective batch of 256. Name your data:
#   --set data.train=train_lmdb --set data.test=val_lmdb
# (`hpcdl data pack --resize 256` makes those), or try it with --set data=synthetic.
net: caffenet
batch_size: 256 # per rank; --global-batch 256 keeps the schedule on many ranks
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
