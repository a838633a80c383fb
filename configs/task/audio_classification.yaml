# @package _global_
# train task=audio_classification dataset.root=sounds
# Trains a small network on a folder that has a subfolder of recordings for each class.
defaults:
  - dataset: audio_folder
  - model: audio_only
  - scheduler: warmup_cosine

optimizer:
  weight_decay: 0.05
parameter_groups:
  no_decay: true
  head_lr_multiplier: 20
training:
  max_epochs: 20
  clip_norm: 1.0
