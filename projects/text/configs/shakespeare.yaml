# train config=shakespeare dataset.root=SHAKESPEARE
# A small GPT that learns Shakespeare's plays a character at a time, at the size and length of nanoGPT's CPU recipe.
defaults:
  - dataset: text
  - model: causal_lm
  - objective: language_model
  - optimizer: adamw
  - scheduler: warmup_cosine

dataset:
  root: ???
  train: input.txt
  tokenizer: characters
model:
  config:
    model_type: gpt2
    n_layer: 4
    n_head: 4
    n_embd: 128
    n_positions: 64
    resid_pdrop: 0.0
    embd_pdrop: 0.0
    attn_pdrop: 0.0
optimizer:
  lr: 3e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1
scheduler:
  final_factor: 0.1
parameter_groups:
  no_decay: true
generation:
  do_sample: true
  temperature: 0.8
  max_new_tokens: 200
training:
  batch_size: 12
  max_updates: 2000
  evaluation_interval: 500
  clip_norm: 1.0
