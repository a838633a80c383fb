# @package _global_
# train task=chat dataset.train=chats.jsonl
# Fine-tunes a language model with LoRA on conversations, instructions, or prompts with completions.
defaults:
  - dataset: chat
  - model: causal_lm
  - objective: language_model
  - scheduler: warmup_cosine

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 16, lora_alpha: 16, target_modules: all-linear}
parameter_groups:
  no_decay: true
training:
  batch_size: 16
  max_epochs: 3
  clip_norm: 1.0
  early_stop: {patience: 1}
