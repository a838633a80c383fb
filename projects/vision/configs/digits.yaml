# train config=digits
# A small convnet on the UCI digits: seconds on a laptop, and no network.
defaults:
  - dataset: digits
  - model: convnet
  - optimizer: adamw
  - scheduler: warmup_cosine

model:
  dropout: 0.2
optimizer:
  lr: 5e-3
scheduler:
  warmup_updates: 20
parameter_groups:
  no_decay: true
training:
  batch_size: 64
  micro_batch_size: 32   # Fixed micro-batches keep the dropout masks the same on any number of workers.
  max_epochs: 20
  log_interval: 100
  evaluation_interval: 100
