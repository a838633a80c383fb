# @package _global_
# train task=grpo dataset.train=prompts.jsonl rewards=exact_match
# Trains a language model with LoRA to write the answers that your rewards score highly.
defaults:
  - dataset: prompts
  - model: causal_lm
  - optimizer: adamw
  - scheduler: constant

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 16, lora_alpha: 16, target_modules: all-linear}
  activation_checkpointing: true   # A group of long texts is not cut into smaller micro-batches, so it has to fit.
update_rule: {_target_: framework.rules.GRPO}
losses:
  cross_entropy: null
  grpo: {_target_: framework.losses.GRPOLoss}
metrics:
  accuracy: null
  reward: {_target_: framework.metrics.MeanReward}
optimizer:
  weight_decay: 0.0
generation:
  num_completions: 8
  max_new_tokens: 256
  do_sample: true
  repetition_penalty: 1.0   # Some checkpoints have one of their own, and the texts of training are sampled without.
training:
  batch_size: 8
  max_epochs: 1
  clip_norm: 1.0
  log_interval: 5
  early_stop: {metric: reward}
