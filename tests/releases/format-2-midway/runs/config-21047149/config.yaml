format_version: 2
dataset:
  _target_: framework.data.Chat
  train: data/chats.jsonl
  root: .
  tokenizer: null
  characters: null
  max_length: null
  packing: true
  val_fraction: 0.1
  test_fraction: 0.1
  val: null
  test: null
  folds: null
  fold: null
  images: null
  quotes: null
  template: null
  system: null
  prompt_prefix: ''
  prompt_suffix: ''
  date: '2026-01-01'
  template_options: null
  reasoning: keep
  source_language: null
  target_language: null
  allow_unknown_tokens: false
  image_processor: null
  image_options: null
  add_special_tokens: true
model:
  _target_: framework.models.CausalLM
  name: data/llama
  lora:
    r: 2
    lora_dropout: 0.1
  pretrained: true
  config: null
  dtype: float32
  activation_checkpointing: false
  generation_defaults: null
  language_tokens: null
  quantize: null
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.001
scheduler:
  _target_: framework.optim.WarmupDecay
  decay: cosine
  warmup_updates: 1
  final_factor: 0.0
  keeps_changes: true
optimizers: {}
update_rule: null
parameter_groups:
  no_decay: false
  lr: {}
  layer_decay: null
  head_lr_multiplier: null
  frozen_until: {}
batch_transforms: {}
losses:
  cross_entropy: null
  language_model:
    _target_: framework.losses.LanguageModelLoss
rewards: {}
metrics:
  accuracy: null
  perplexity:
    _target_: framework.metrics.Perplexity
callbacks: {}
loggers:
  tensorboard: null
training:
  seed: 0
  batch_size: 8
  micro_batch_size: 8
  max_updates: 6
  max_epochs: null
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
  log_interval: 50
  evaluation_interval: null
  evaluate_at_start: false
  checkpoint_interval: 1000
  checkpoint_minutes: 30.0
  early_stop:
    patience: null
    metric: loss
    mode: auto
    min_delta: 0.0
checkpoint:
  baseline: false
  init_from: null
  init_mapping: {}
  max_to_keep: 2
  background: auto
  rescue: auto
  rescue_seconds: 120.0
generation:
  max_new_tokens: 4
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
  _target_: framework.distributed.auto
env:
  save_dir: /tmp/lockstep-release/runs/config-21047149
  data_dir: /tmp/lockstep-release/cache
  shard_cache_gb: 50.0
  user_dir: null
  work_dir: /tmp/lockstep-release
# The arguments above that the experiment left to their defaults.
defaulted: [dataset.add_special_tokens, dataset.allow_unknown_tokens, dataset.characters, dataset.date, dataset.fold,
  dataset.folds, dataset.image_options, dataset.image_processor, dataset.images, dataset.max_length, dataset.packing,
  dataset.prompt_prefix, dataset.prompt_suffix, dataset.quotes, dataset.reasoning, dataset.root, dataset.source_language,
  dataset.system, dataset.target_language, dataset.template, dataset.template_options, dataset.test, dataset.test_fraction,
  dataset.tokenizer, dataset.val, dataset.val_fraction, model.activation_checkpointing, model.config, model.dtype,
  model.generation_defaults, model.language_tokens, model.pretrained, model.quantize, scheduler.final_factor, scheduler.keeps_changes]
