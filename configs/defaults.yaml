# Every key, with its default. An experiment file lies over this one, and the command line over both.
# A component is a `_target_` and its constructor's arguments; `model=NAME` takes one from the group configs/model/.
# The comment above each key is its meaning in the reference, which `make docs` writes.

defaults:
  # Any torch optimizer. The options are `adamw`, `adam` and `sgd`.
  - optimizer: adamw
  # How the workers share the training: `auto`, `single`, `ddp`, `fsdp`, `horovod`, `deepspeed` or `xla`.
  - backend: auto
  # How the workers are started: `local`, `static`, `elastic`, `horovod` or `ray`.
  - launcher: local

# Whether the command trains, scores a split, or writes predictions.
run_type: train

# The data. It is a shipped dataset, `framework.data.Splits` over any torch datasets, or a builder of your own.
dataset: null
# Any `torch.nn.Module`. It takes a tuple's inputs or a dict, and gives a tensor or a dict.
model: null
# Any torch scheduler. Its `interval` says whether it is stepped after each `update` or each `epoch`.
scheduler: null
# A training step of your own. Without one, an update makes one backward pass and steps each optimizer.
update_rule: null
# More optimizers by name, each with its `modules`, `scheduler` and `clip_norm`. `optimizer` trains the rest.
optimizers: {}

parameter_groups:
  # Whether biases and normalisation layers are left out of weight decay.
  no_decay: false
  # A learning rate for each submodule, such as `{encoder: 1e-5}`. The longest matching name wins.
  lr: {}
  # Each layer's rate is this share of the rate of the layer above it, such as 0.75.
  layer_decay: null
  # Where pretrained weights are trained, new layers such as a head get this many times the rate.
  head_lr_multiplier: null
  # The number of epochs for which each submodule stays frozen, such as `{image_encoder: 2}`.
  frozen_until: {}

# The losses by name, which are added up. In this map and those below it, `null` removes an entry.
losses:
  cross_entropy: {_target_: framework.losses.CrossEntropy}
# The rewards by name, which score generated texts for `task=grpo`. They are added up, each with its `weight`.
rewards: {}
# The metrics by name, which each evaluation reports.
metrics:
  accuracy: {_target_: framework.metrics.Accuracy}
# Changes to each training batch, such as MixUp, by name.
batch_transforms: {}
# The callbacks by name.
callbacks: {}
# The loggers by name.
loggers:
  tensorboard: {_target_: framework.training.TensorBoard}

training:
  # The seed of all randomness in the run.
  seed: 0
  # The number of samples in one update, over all workers.
  batch_size: 32
  # The samples in one forward pass. auto takes the most that fit in memory and give each worker some work.
  # null gives each worker one micro-batch, however many workers there are.
  micro_batch_size: auto
  # The run ends after this many updates. Set this key or `max_epochs`; with both, the earlier one ends it.
  max_updates: null
  # The run ends after this many passes over the training split.
  max_epochs: null
  # The run saves and exits with code 142 after this many minutes. The same command continues it.
  max_minutes: null
  # The order of the training samples. `weighted` follows `dataset.weights`, and `balanced` evens out the classes.
  sampling: shuffle
  # Whether training leaves out the last batch of an epoch if it is short.
  drop_last: false
  # Whether an update's samples are sorted before they are cut into micro-batches, to need less padding.
  sort_by_length: auto
  # Whether texts are padded to a few lengths, so that CUDA graphs can replay them. `auto` does so on a GPU.
  fixed_shapes: auto
  # Whether a frozen encoder runs once for each sample, in place of once in each epoch.
  precompute_frozen: false
  # The number of data loader processes of each worker. `auto` takes the spare cores, on a GPU that lacks the data.
  num_workers: auto
  # How loader processes are started. By default they are forked on Linux, and spawned elsewhere.
  worker_start_method: null
  # The device. `auto` takes a CUDA GPU if there is one. Apple's GPU must be asked for, as `mps`.
  device: auto
  # Mixed precision. `auto` is `bf16` on a GPU that has it, and else `fp32`. `fp16` comes with a loss scaler.
  precision: auto
  # Whether TensorFloat-32 is used, everywhere or in convolutions alone. `auto` uses it on a GPU that has it.
  tf32: auto
  # `auto` takes deterministic kernels wherever they exist. `true` refuses all others, and gives the same bits on any
  # number of workers.
  deterministic: auto
  # With `false`, `deterministic=true` only refuses other kernels, and sums are added in any order.
  fixed_order: true
  # The number of torch's threads in each worker. `auto` is its share of the cores, or 1 under `deterministic=true`.
  cpu_threads: auto
  # Whether `torch.compile` is used. `auto` compiles a shipped model on a GPU, if the run is long enough to gain.
  compile: auto
  # Whether updates are replayed as CUDA graphs. `auto` does so for a model that declares `graph_safe`.
  cuda_graph: auto
  # The memory format of convolutions. `auto` follows the model's attribute `channels_last`.
  channels_last: auto
  # Gradient clipping. The norm of each optimizer's gradients is limited to this value.
  clip_norm: null
  # Whether BatchNorm normalises over the whole batch. It needs one micro-batch for each worker.
  sync_batchnorm: false
  # Whose micro-batches make BatchNorm's running statistics.
  batchnorm_statistics: all_ranks
  # Whether the model is built with no memory, and then filled module by module. It is meant for `fsdp`.
  meta_init: false
  # The number of updates between two logged training losses.
  log_interval: 50
  # The number of updates between two validations. By default there is one after each epoch.
  evaluation_interval: null
  # Whether the run also validates at update 0. That score is only logged.
  evaluate_at_start: false
  # The number of updates between two checkpoints. A run also saves at its end, when it is interrupted, and at each new
  # best.
  checkpoint_interval: 1000
  # The run also saves when this many minutes have passed since its last checkpoint.
  checkpoint_minutes: 30
  early_stop:
    # The run stops after this many validations with no improvement, and keeps the best weights. `null` turns that off.
    patience: null
    # The validation value that is watched: `loss`, or a name under `metrics`.
    metric: loss
    # Whether lower or higher is better. `auto` asks the metric, and minimises a loss.
    mode: auto
    # A gain that is no larger than this is no improvement.
    min_delta: 0.0

checkpoint:
  # `auto` continues the run in the folder. `force` does so despite changes, and `false` moves the old run aside.
  resume: auto
  # Whether an evaluation scores the model as it is before training, even where a trained run exists.
  baseline: false
  # Weights to start from or to evaluate: a run folder, a checkpoint or a file of weights.
  init_from: null
  # The submodules to take from there, as `{name there: name here}`. By default all are taken.
  init_mapping: {}
  # How many of the newest checkpoints are kept, besides the best. `null` keeps all.
  max_to_keep: 2
  # Whether checkpoints are written from a copy while training goes on. `auto` does so on a GPU, or for up to 64 MB.
  background: auto
  # Whether a survivor saves the last update when a worker is lost. `auto` does so everywhere but over NCCL.
  rescue: auto
  # The longest that a failed job may take for that.
  rescue_seconds: 120

generation:
  # The most tokens in a generated text. `auto` is enough for 99% of the training answers, and at least 128.
  max_new_tokens: auto
  # The fewest tokens in a generated text.
  min_new_tokens: null
  # The number of beams. With one, the likeliest token is taken at each step.
  num_beams: 1
  # Under beam search, a text's score is divided by its length to this power. By default it is the checkpoint's own.
  length_penalty: null
  # A value above 1 makes tokens less likely that have occurred before. By default it is the checkpoint's own.
  repetition_penalty: null
  # No sequence of this many tokens may occur twice. By default it is the checkpoint's own.
  no_repeat_ngram_size: null
  # Whether each token is drawn at random. The draws depend only on the prompt and the seed.
  do_sample: false
  # The scores are divided by this number before a token is drawn.
  temperature: 1.0
  # Only this many of the likeliest tokens are drawn from.
  top_k: null
  # Only the likeliest tokens that together have this probability are drawn from.
  top_p: null
  # The seed of the draws. By default it is `training.seed`.
  seed: null
  # The number of texts that training samples for each prompt, where an update generates, as that of `task=grpo` does.
  num_completions: 1
  # The most texts that a worker generates at once in such a run. In training, it takes at least one micro-batch's.
  batch_size: 64
  # A validation generates texts for only this many prompts, spread over the split. By default it takes all.
  val_prompts: null
  # The number of generated texts that the loggers get at each evaluation, and at each line of a run that generates.
  examples: 4

prediction:
  # The split that `run_type=predict` reads.
  split: test
  # The format of the prediction file. `vqa` is that of the VQA challenge's server.
  format: jsonl

distributed:
  # The seconds of silence after which a worker counts as dead or frozen.
  heartbeat_timeout: 60
  # The seconds after which a live worker counts as stuck, or a missing one as never coming.
  timeout: 1800
  # The seconds that a reward may take for the texts of one prompt.
  reward_timeout: 120
  # Whether the data is prepared by rank 0 alone, or by the first rank of each node.
  prepare_on: global

env:
  # The run folder, on a disk that all nodes share. By default it is `runs/NAME-HASH`, with a hash of the settings.
  save_dir: null
  # The folder for downloads and prepared data.
  data_dir: ${oc.env:LOCKSTEP_DATA_DIR,'~/.cache/lockstep'}
  # The most gigabytes of remote or compressed shards that `dataset=shards` keeps there.
  shard_cache_gb: 50
  # The folder of a project of your own, or a list of such folders.
  user_dir: null
  # The folder from which relative paths start. By default it is where the command runs.
  work_dir: null
