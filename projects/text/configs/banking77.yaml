# train config=banking77 dataset.root=BANKING77
# Fine-tunes MiniLM to tell which of 77 intents a question to a bank has.
defaults:
  - dataset: annotations
  - model: text_only
  - optimizer: adamw
  - scheduler: warmup_linear

dataset:
  root: ???
  train: train.csv
  test: test.csv
  columns: {label: category}
  val_fraction: 0.05
  text_processor: {max_length: 64}
model:
  text_encoder: {name: sentence-transformers/all-MiniLM-L6-v2, pooling: mean}
losses:
  cross_entropy: {label_smoothing: 0.1}
optimizer:
  lr: 2.5e-4
scheduler:
  warmup_updates: 50
parameter_groups:
  no_decay: true
  lr: {heads: 5e-3}
training:
  batch_size: 32
  micro_batch_size: 16   # A fixed size keeps the dropout masks the same on any number of workers.
  max_epochs: 2
  clip_norm: 1.0
