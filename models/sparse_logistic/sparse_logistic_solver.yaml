# Reads train.vw and test.vw in the working directory. For others:
#   --set data.train=PATH --set data.test=PATH
net: sparse_logistic
data: {train: train.vw, test: test.vw}
batch_size: 64
shuffle: true
type: AdaGrad  # rare features keep a high rate
base_lr: 0.1
lr_policy: fixed
epochs: 5
random_seed: 1
