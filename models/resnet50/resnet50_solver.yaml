# 90 epochs of ImageNet. base_lr suits one rank's batch, and grows with the ranks. Name your data:
#   --set data.train=train_lmdb --set data.test=val_lmdb
# (`hpcdl data pack --encode jpeg` makes those), or try it with --set data=synthetic.
net: resnet50
batch_size: 32 # per rank
shuffle: true
transform: {random_resized_crop: 224, mirror: true, mean_values: [104, 117, 123]}
base_lr: 0.0125
lr_scaling: linear
lr_policy: cosine
momentum: 0.9
weight_decay: 0.0001
label_smoothing: 0.1
epochs: 90
display: 20
test_interval: 5000
test_initialization: false
snapshot: 5000
random_seed: 1
