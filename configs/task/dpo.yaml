# @package _global_
# train task=dpo dataset.train=pairs.jsonl
# Teaches a language model, with LoRA, to prefer the chosen reply of each pair to the rejected one.
defaults:
  - dataset: preferences
  - model: causal_lm
  - objective: dpo
  - scheduler: warmup_cosine

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 16, lora_alpha: 16, target_modules: all-linear}
parameter_groups:
  no_decay: true
training:
  batch_size: 16
  max_epochs: 1
  clip_norm: 1.0
