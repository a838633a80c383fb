# train config=e2e dataset.root=E2E
# Trains adapters for distilgpt2 to describe a restaurant from a list of its attributes.
defaults:
  - dataset: chat
  - model: causal_lm
  - objective: language_model
  - metrics: bleu
  - optimizer: adamw
  - scheduler: warmup_linear

dataset:
  root: ???
  train: trainset.csv.gz
  val: devset.csv
  test: testset_w_refs.csv
  columns: {prompt: mr, completion: ref}
  prompt_suffix: "\n"
model:
  name: distilbert/distilgpt2
  config: {resid_pdrop: 0.0, embd_pdrop: 0.0, attn_pdrop: 0.0}   # No row is seen twice.
  lora: {r: 16, lora_alpha: 32, target_modules: all-linear}
metrics:
  bleu: {lowercase: true}       # As in the challenge.
optimizer:
  lr: 1e-3
scheduler:
  warmup_updates: 20
generation:
  num_beams: 5
  max_new_tokens: 80
  val_prompts: 183
training:
  batch_size: 16
  micro_batch_size: 8
  sort_by_length: true
  max_updates: 800
  clip_norm: 1.0
