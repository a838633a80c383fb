# @package _global_
# train task=image_pair_classification dataset.train=image_pairs.csv
# Fine-tunes a pretrained encoder to give two images a class. Add model=vilt if each pair has a sentence, as in NLVR2.
defaults:
  - dataset: annotations
  - model: image_only
  - scheduler: warmup_linear

dataset:
  image_pairs: true
parameter_groups:
  no_decay: true
  head_lr_multiplier: 10
training:
  max_epochs: 10
  clip_norm: 1.0
  early_stop: {patience: 3}
