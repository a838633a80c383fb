# train config=e2e dataset.root=E2E
# Fine-tunes t5-small to describe a restaurant from a list of its attributes.
defaults:
  - dataset: chat
  - model: seq2seq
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
model:
  name: google-t5/t5-small
  config: {dropout_rate: 0.0}   # No row is seen twice.
metrics:
  bleu: {lowercase: true}       # As in the challenge.
optimizer:
  lr: 1e-3
scheduler:
  warmup_updates: 20
generation:
  num_beams: 5
  no_repeat_ngram_size: 4
  max_new_tokens: 100
training:
  batch_size: 16
  micro_batch_size: 8
  sort_by_length: true
  max_updates: 600
  clip_norm: 1.0
