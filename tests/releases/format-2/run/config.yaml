format_version: 2
dataset:
  _target_: framework.data.Digits
  shift: 0
  folds: null
  fold: null
model:
  _target_: framework.models.MLP
  dropout: 0.2
  hidden:
  - 4
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.005
scheduler:
  _target_: framework.optim.WarmupDecay
  decay: none
  warmup_updates: 20
  final_factor: 0.0
  keeps_changes: true
optimizers: {}
update_rule: null
parameter_groups:
  no_decay: true
  lr: {}
  layer_decay: null
  head_lr_multiplier: null
  frozen_until: {}
batch_transforms: {}
losses:
  cross_entropy:
    _target_: framework.losses.CrossEntropy
    output_key: scores
    target_key: targets
    label_smoothing: 0.0
    class_weights: null
    ignore_index: -100
    class_dim: null
    class_counts: null
    multi_label: false
rewards: {}
metrics:
  accuracy:
    _target_: framework.metrics.Accuracy
    ignore_index: -100
    class_dim: null
    multi_label: false
callbacks:
  average:
    _target_: framework.training.EMA
    decay: 0.5
    warmup: true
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
  drop_last: false
  sort_by_length: false
  fixed_shapes: false
  precompute_frozen: false
  num_workers: auto
  worker_start_method: null
  device: cpu
  precision: fp32
  tf32: false
  deterministic: auto
  fixed_order: true
  cpu_threads: auto
  compile: false
  cuda_graph: auto
  channels_last: auto
  clip_norm: null
  sync_batchnorm: false
  batchnorm_statistics: all_ranks
  meta_init: false
  log_interval: 100
  evaluation_interval: 2
  evaluate_at_start: false
  checkpoint_interval: 1000
  checkpoint_minutes: 30.0
  early_stop:
    patience: 5
    metric: loss
    mode: auto
    min_delta: 0.0
checkpoint:
  baseline: false
  init_from: null
  init_mapping: {}
  max_to_keep: 1
  background: auto
  rescue: auto
  rescue_seconds: 120.0
generation:
  max_new_tokens: auto
  min_new_tokens: null
  num_beams: 1
  length_penalty: null
  repetition_penalty: null
  no_repeat_ngram_size: null
  do_sample: false
  temperature: 1.0
  top_k: null
  top_p: null
  seed: null
  num_completions: 1
  batch_size: 64
  val_prompts: null
  examples: 4
prediction:
  split: test
  format: jsonl
distributed:
  heartbeat_timeout: 60.0
  timeout: 1800.0
  reward_timeout: 120.0
  prepare_on: global
backend:
  _target_: framework.distributed.FSDP
  shard_modules: []
  activation_checkpointing: false
env:
  save_dir: /tmp/release-_8avu7j5/run
  data_dir: /tmp/release-_8avu7j5/data
  shard_cache_gb: 50.0
  user_dir: null
  work_dir: /tmp/release-_8avu7j5
# The arguments above that the experiment left to their defaults.
defaulted: [callbacks.average.warmup, dataset.fold, dataset.folds, dataset.shift, losses.cross_entropy.class_counts,
  losses.cross_entropy.class_dim, losses.cross_entropy.class_weights, losses.cross_entropy.ignore_index, losses.cross_entropy.label_smoothing,
  losses.cross_entropy.multi_label, losses.cross_entropy.output_key, losses.cross_entropy.target_key, metrics.accuracy.class_dim,
  metrics.accuracy.ignore_index, metrics.accuracy.multi_label, scheduler.final_factor, scheduler.keeps_changes]
