format_version: 1
dataset:
  _target_: framework.data.Mixture
  datasets:
    a:
      _target_: pinned.parts.Points
    b:
      _target_: pinned.parts.Points
      size: 9
model:
  _target_: pinned.parts.Net
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.05
scheduler:
  _target_: framework.optim.WarmupDecay
  decay: cosine
  warmup_updates: 100
parameter_groups:
  no_decay: true
  lr:
    head: 0.02
losses:
  cross_entropy:
    _target_: framework.losses.CrossEntropy
metrics:
  accuracy:
    _target_: framework.metrics.Accuracy
callbacks:
  watcher:
    _target_: pinned.parts.Watcher
loggers:
  tensorboard: null
  stop:
    _target_: __main__.Stop
training:
  seed: 0
  batch_size: 6
  micro_batch_size: 4
  max_updates: 14
  max_epochs: null
  max_minutes: null
  sampling: shuffle
  num_workers: null
  worker_start_method: null
  device: cpu
  precision: fp32
  deterministic: false
  compile: false
  cuda_graph: false
  channels_last: auto
  clip_norm: 1.0
  sync_batchnorm: false
  meta_init: false
  log_interval: 1
  evaluation_interval: null
  checkpoint_interval: 1000
  checkpoint_minutes: 30.0
  early_stop:
    patience: null
    metric: loss
    mode: auto
    min_delta: 0.0
checkpoint:
  init_from: null
  init_mapping: {}
  max_to_keep: 2
  background: auto
prediction:
  split: test
  format: jsonl
distributed:
  heartbeat_timeout: 60.0
  timeout: 1800.0
  prepare_on: global
backend:
  _target_: framework.distributed.auto
env:
  save_dir: /tmp/release-79mtmg43/mixture
  data_dir: /tmp/release-79mtmg43/data
  user_dir: /tmp/release-79mtmg43/pinned
  work_dir: /tmp/release-79mtmg43
