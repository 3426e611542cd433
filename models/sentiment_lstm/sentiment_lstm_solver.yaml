# Run `hpcdl data get imdb` first. For your own text, see docs/data.md.
net: sentiment_lstm
data: imdb
batch_size: 32
shuffle: true
cache: true
type: Adam
base_lr: 0.005
momentum: 0.9
momentum2: 0.999
clip_gradients: 5
lr_policy: fixed
epochs: 3
random_seed: 1
