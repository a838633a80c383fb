# @package _global_
# train task=tabular dataset.train=houses.csv dataset.target=price objective=regression
# Predicts one column of a table from the others. Leave out objective=regression to predict a class.
defaults:
  - dataset: table
  - model: tabular
  - scheduler: warmup_cosine

parameter_groups:
  no_decay: true
  head_lr_multiplier: 20
training:
  batch_size: 128
  max_epochs: 50
  clip_norm: 1.0
  early_stop: {patience: 15}
