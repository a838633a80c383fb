# @package _global_
# train task=captioning dataset.train=captions.jsonl
# Fine-tunes a vision-language model with LoRA to describe an image.
defaults:
  - dataset: chat
  - model: image_to_text
  - objective: language_model
  - metrics: [cider, bleu]
  - scheduler: warmup_cosine

dataset:
  prompt_prefix: Describe the image in one sentence.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {r: 16, lora_alpha: 16}
metrics:
  bleu: {lowercase: true}
parameter_groups:
  no_decay: true
training:
  batch_size: 16
  max_epochs: 1
  clip_norm: 1.0
