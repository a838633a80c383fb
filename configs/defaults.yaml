# Every key, with its default. An experiment file lies over this one, and the command line over both.
# A component is a `_target_` and its constructor's arguments; `model=NAME` takes one from the group configs/model/.

defaults:
  - optimizer: adamw
  - backend: auto      # auto, single, ddp, fsdp, horovod, deepspeed, xla
  - launcher: local    # local, static, elastic, horovod, ray

run_type: train        # train, val, test or predict

dataset: null          # framework.data.Splits over any torch datasets, or a framework.DatasetBuilder.
model: null            # Any torch.nn.Module. It takes a tuple's inputs or a dict, and gives a tensor or a dict.
scheduler: null        # Any torch scheduler. Its `interval` says whether it is stepped each `update` or each `epoch`.
update_rule: null      # A step of one's own. null makes one backward pass, and steps each optimizer.
optimizers: {}         # More, by name, each with its `modules`, `scheduler` and `clip_norm`. `optimizer` gets the rest.

parameter_groups:
  no_decay: false      # true: no weight decay on biases and normalisation layers.
  lr: {}               # A rate for each submodule, such as {encoder: 1e-5}. The longest matching name wins.
  layer_decay: null    # Such as 0.75: each layer's rate is this share of the rate of the layer above it.
  head_lr_multiplier: null   # Such as 20: where pretrained weights are trained, new layers get this many times the rate.
  frozen_until: {}     # The epochs for which each submodule stays frozen, such as {image_encoder: 2}.

# Maps from a name to a component. null removes an entry.
losses:
  cross_entropy: {_target_: framework.losses.CrossEntropy}
metrics:
  accuracy: {_target_: framework.metrics.Accuracy}
batch_transforms: {}   # For training batches alone, such as MixUp.
callbacks: {}
loggers:
  tensorboard: {_target_: framework.training.TensorBoard}

training:
  seed: 0
  batch_size: 32              # Samples in one update, over all ranks.
  micro_batch_size: null      # Samples in one forward pass. null gives each rank one micro-batch of the batch.
  max_updates: null           # Set this or max_epochs. With both, the earlier one ends the run.
  max_epochs: null
  max_minutes: null           # Save and exit with code 142 after this long; the same command goes on.
  sampling: shuffle           # shuffle, sequential, weighted (by dataset.weights) or balanced (by class).
  drop_last: false            # Leave out an epoch's last batch in training, if it is short.
  sort_by_length: auto        # Sort an update's samples before they are cut into micro-batches, to pad less.
  fixed_shapes: auto          # Pad texts to a few lengths, so that CUDA graphs can replay them. auto: on a GPU.
  precompute_frozen: false    # Run a frozen encoder once a sample, and not once an epoch.
  num_workers: auto           # Loader processes a rank. auto: on a GPU that lacks the data, the spare cores.
  worker_start_method: null   # fork or spawn. null: fork on Linux, spawn elsewhere.
  device: auto                # auto, cpu, cuda, or mps for Apple's GPU, which auto leaves alone
  precision: auto             # fp32, bf16, or fp16 with a loss scaler. auto: bf16 on a GPU that has it, else fp32.
  tf32: auto                  # TensorFloat-32: true, false, or in convolutions alone. auto: on a GPU that has it.
  deterministic: auto         # auto takes deterministic kernels where they exist. true: same bits at any world size.
  fixed_order: true           # false: deterministic=true only refuses other kernels, and sums take any order.
  cpu_threads: auto           # Torch's threads in each worker. auto: its share of the cores, or 1 under a fixed order.
  compile: auto               # true, layers or max-autotune. auto: a shipped model on a GPU, if the run is long enough.
  cuda_graph: auto            # auto replays the updates of a model that says graph_safe; true, those of any.
  channels_last: auto         # For convolutions. auto: if the model says channels_last, as most shipped ones do.
  clip_norm: null             # Clip the norm of each optimizer's gradients to this.
  sync_batchnorm: false       # BatchNorm over the whole batch. Needs one micro-batch a rank.
  batchnorm_statistics: all_ranks   # Whose micro-batches make the running statistics: all_ranks or rank_zero.
  meta_init: false            # Build the model with no memory, then fill it module by module: for fsdp.
  log_interval: 50            # Intervals count updates.
  evaluation_interval: null   # null: after each epoch.
  evaluate_at_start: false    # Also validate at update 0, for the logs alone.
  checkpoint_interval: 1000   # A run also saves at its end, when it is interrupted, and at each new best.
  checkpoint_minutes: 30      # Also save when this long has passed since the last save.
  early_stop:
    patience: null            # Stop after this many evaluations with no improvement. null turns it off.
    metric: loss              # loss, or a name under metrics; measured on val.
    mode: auto                # min or max. auto asks the metric, and minimises a loss.
    min_delta: 0.0            # A smaller gain is no improvement.

checkpoint:
  resume: auto         # auto continues a run; force does so despite changes; false moves the old run aside.
  baseline: false      # true: an evaluation scores the model as it is before training, even where a run exists.
  init_from: null      # Weights to start from or to evaluate: a run, a checkpoint, a .safetensors or a .ckpt file.
  init_mapping: {}     # Take only these submodules, as {name there: name here}. Empty takes all.
  max_to_keep: 2       # The newest checkpoints, besides the best. null keeps all.
  background: auto     # Write from a copy while training goes on. auto: on a GPU, or for a state up to 64 MB.
  rescue: auto         # When a rank is lost, a survivor saves its last update. auto: everywhere but over NCCL.
  rescue_seconds: 120  # The most that a failed job may take for that.

generation:                    # For a model that writes. A null penalty is the pretrained checkpoint's own, if any.
  max_new_tokens: auto         # auto: enough for 99% of the training answers, and at least 128.
  min_new_tokens: null
  num_beams: 1                 # 1 takes the likeliest token at each step.
  length_penalty: null         # For beams: a text's score is divided by its length to this power.
  repetition_penalty: null
  no_repeat_ngram_size: null
  do_sample: false             # Draw each token. The draws are keyed by the prompt and the seed.
  temperature: 1.0
  top_k: null
  top_p: null
  seed: null                   # null: training.seed.
  val_prompts: null            # Write texts for only this many prompts of val, spread over it. null: for all.
  examples: 4                  # Texts that the loggers get at each evaluation.

prediction:
  split: test          # The split that run_type=predict reads.
  format: jsonl        # jsonl, csv, or vqa for the VQA challenge's server.

distributed:
  heartbeat_timeout: 60   # Seconds of silence after which a rank counts as dead or frozen.
  timeout: 1800           # Seconds after which a live rank counts as stuck, or a missing one as never coming.
  prepare_on: global      # global: rank 0 prepares the data. node: the first rank of each node does.

env:
  save_dir: null       # The run folder, on a disk that all nodes share. null: runs/<config name>-<hash of settings>.
  data_dir: ${oc.env:LOCKSTEP_DATA_DIR,'~/.cache/lockstep'}   # Where downloads go.
  shard_cache_gb: 50   # The most that dataset=shards keeps there of remote or compressed shards.
  user_dir: null       # A project folder, or a list of them.
  work_dir: null       # What relative paths refer to. null: where the command runs.
