format_version: 1
dataset:
  _target_: framework.data.Annotations
  train: items.csv
  image_processor:
    _target_: framework.data.ImageProcessor
    size: 8
  text_processor:
    _target_: framework.data.TextProcessor
  region_processor:
    _target_: framework.data.RegionProcessor
  root: data/shop
  images: photos
  columns:
    image: photo
    text: title
    label: category
  val_fraction: 0.25
model:
  image_encoder:
    _target_: framework.models.ConvEncoder
    channels:
    - 2
  text_encoder:
    _target_: framework.models.LSTMEncoder
    size: 4
    word_size: 4
  _target_: framework.models.Fused
  fusion: concat
  heads:
    classification:
      _target_: framework.models.ClassificationHead
  size: 4
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.001
scheduler: null
optimizers: {}
update_rule: null
parameter_groups:
  no_decay: false
  lr: {}
  layer_decay: null
  frozen_until: {}
batch_transforms: {}
losses:
  cross_entropy:
    _target_: framework.losses.CrossEntropy
metrics:
  accuracy:
    _target_: framework.metrics.Accuracy
callbacks: {}
loggers:
  tensorboard: null
training:
  seed: 0
  batch_size: 8
  micro_batch_size: null
  max_updates: 6
  max_epochs: null
  max_minutes: null
  sampling: shuffle
  drop_last: false
  sort_by_length: false
  precompute_frozen: false
  num_workers: null
  worker_start_method: null
  device: cpu
  precision: fp32
  tf32: auto
  deterministic: false
  compile: false
  cuda_graph: false
  channels_last: auto
  clip_norm: null
  sync_batchnorm: false
  meta_init: false
  log_interval: 50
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
  rescue: auto
  rescue_seconds: 120.0
generation:
  max_new_tokens: 128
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
  val_prompts: null
  examples: 4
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
  save_dir: /tmp/lockstep-release/runs/config-71084310
  data_dir: /tmp/lockstep-release/cache
  shard_cache_gb: 50.0
  user_dir: null
  work_dir: /tmp/lockstep-release
