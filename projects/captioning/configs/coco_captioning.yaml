# train config=coco_captioning dataset.root=COCO
# Fine-tunes SmolVLM with LoRA to write captions as COCO's are written.
defaults:
  - dataset: chat
  - model: image_to_text
  - objective: language_model
  - metrics: [cider, bleu]
  - optimizer: adamw
  - scheduler: warmup_cosine

dataset:
  root: ???
  train: annotations/captions_train2017.json
  test: annotations/captions_val2017.json
  val_fraction: 0.01
  prompt_prefix: Describe the image in one sentence.
  image_options: {do_image_splitting: false}   # One tile of 512 pixels, in place of up to 17.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {r: 16, lora_alpha: 32}
metrics:
  bleu: {lowercase: true}
optimizer:
  lr: 3e-4
scheduler:
  warmup_updates: 10
generation:
  max_new_tokens: 40
training:
  batch_size: 16
  micro_batch_size: 4
  max_epochs: 1
  clip_norm: 1.0
