# @package _global_
# train task=image_classification dataset.root=photos
# Fine-tunes a pretrained vision transformer on a folder that has a subfolder of images for each class.
defaults:
  - dataset: image_folder
  - model: transformers
  - scheduler: warmup_cosine

model:
  name: facebook/dinov2-small
  model_class: AutoModelForImageClassification
parameter_groups:
  no_decay: true
  head_lr_multiplier: 20
training:
  max_epochs: 10
  clip_norm: 1.0
  early_stop: {patience: 2}
