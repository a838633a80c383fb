# train config=wnut17 dataset.root=WNUT17
# Fine-tunes RoBERTa to find rare and new entities in posts from social media.
defaults:
  - task: token_classification

dataset:
  root: ???
  train: wnut17train.conll
  val: emerging.dev.conll
  test: emerging.test.annotated
optimizer:
  lr: 6e-5
parameter_groups:
  head_lr_multiplier: 10
training:
  micro_batch_size: 16   # A fixed size keeps the dropout masks the same on any number of workers.
  max_epochs: 2
