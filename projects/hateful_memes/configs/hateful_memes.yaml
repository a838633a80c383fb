# train config=hateful_memes dataset.root=MEMES
# The Hateful Memes challenge with MMBT. Obtain the data under its own licence.
defaults:
  - dataset: annotations
  - model: mmbt
  - scheduler: warmup_linear
  - metrics: roc_auc

dataset:
  root: ???
  train: train.jsonl
  val: dev_seen.jsonl
  test: test_seen.jsonl
optimizer:
  lr: 2e-5
scheduler:
  warmup_updates: 200
parameter_groups:
  no_decay: true
training:
  batch_size: 32
  micro_batch_size: 16   # Fixed micro-batches keep dropout and BatchNorm the same on any number of workers.
  max_epochs: 10
  clip_norm: 1.0
  early_stop: {patience: 3, metric: roc_auc}
