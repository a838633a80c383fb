# @package _global_
# train task=vqa dataset.train=questions.jsonl
# Fine-tunes a vision-language model with LoRA to answer a question about an image in a few words.
defaults:
  - dataset: chat
  - model: image_to_text
  - objective: language_model
  - metrics: [exact_match, answer_accuracy]
  - scheduler: warmup_cosine

model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {r: 16, lora_alpha: 16}
metrics:
  exact_match: {ignore_case: true}
parameter_groups:
  no_decay: true
training:
  batch_size: 16
  max_epochs: 1
  clip_norm: 1.0
