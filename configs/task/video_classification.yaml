# @package _global_
# train task=video_classification dataset.train=clips
# Fine-tunes a pretrained model on a folder that has a subfolder of clips for each class, or on a table of clips.
defaults:
  - dataset: videos
  - model: video
  - scheduler: warmup_cosine

parameter_groups:
  no_decay: true
  head_lr_multiplier: 10
training:
  batch_size: 8
  max_epochs: 15
  clip_norm: 1.0
  early_stop: {patience: 4}
