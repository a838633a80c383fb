format_version: 1
dataset:
  _target_: framework.data.Digits
model:
  _target_: framework.models.MLP
  hidden:
  - 4
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.005
scheduler:
  _target_: framework.optim.WarmupDecay
  decay: none
  warmup_updates: 0
parameter_groups:
  no_decay: true
  lr: {}
losses:
  cross_entropy:
    _target_: framework.losses.CrossEntropy
metrics:
  accuracy:
    _target_: framework.metrics.Accuracy
callbacks:
  average:
    _target_: framework.training.EMA
    decay: 0.5
loggers:
  tensorboard: null
training:
  seed: 0
  batch_size: 64
  micro_batch_size: 32
  max_updates: 4
  max_epochs: 20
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
  clip_norm: null
  sync_batchnorm: false
  meta_init: false
  log_interval: 100
  evaluation_interval: 2
  checkpoint_interval: 1000
  checkpoint_minutes: 30.0
  early_stop:
    patience: 5
    metric: loss
    mode: auto
    min_delta: 0.0
checkpoint:
  init_from: null
  init_mapping: {}
  max_to_keep: 1
  background: auto
prediction:
  split: test
  format: jsonl
distributed:
  heartbeat_timeout: 60.0
  timeout: 1800.0
  prepare_on: global
backend:
  _target_: framework.distributed.FSDP
  shard_modules: []
  activation_checkpointing: false
env:
  save_dir: /tmp/release-y1rp6mlj/run
  data_dir: /tmp/release-y1rp6mlj/data
  user_dir: null
  work_dir: /tmp/release-y1rp6mlj
