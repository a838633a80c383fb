# @package _global_
# train task=text_classification dataset.train=train.csv
# Fine-tunes a pretrained transformer to give each text, or each pair of texts, a class.
defaults:
  - dataset: annotations
  - model: transformers
  - scheduler: warmup_linear

model:
  name: distilbert/distilbert-base-uncased
parameter_groups:
  no_decay: true
  head_lr_multiplier: 20
training:
  batch_size: 16
  max_epochs: 10
  clip_norm: 1.0
  early_stop: {patience: 2}
