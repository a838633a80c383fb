# train config=fashion_mnist
# A four-layer convnet on Fashion-MNIST, which it downloads (30 MB).
defaults:
  - dataset: fashion_mnist
  - model: convnet
  - optimizer: adamw
  - scheduler: warmup_cosine

dataset:
  shift: 1
  flip: true
model:
  channels: [32, 64]
  depth: 2
  dropout: 0.3
  batch_norm: true
optimizer:
  lr: 2e-3
  weight_decay: 0.05
scheduler:
  warmup_updates: 200
parameter_groups:
  no_decay: true
training:
  batch_size: 128
  micro_batch_size: 64   # Fixed micro-batches keep dropout and BatchNorm the same on any number of workers.
  max_epochs: 8
  log_interval: 100
