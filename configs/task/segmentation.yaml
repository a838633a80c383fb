# @package _global_
# train task=segmentation dataset.train=cells
# Fine-tunes a U-Net with a pretrained encoder to give each pixel a class, from a folder of images and masks.
defaults:
  - scheduler: warmup_cosine

dataset:
  _target_: framework.data.Masks
  train: ???
  # Nothing is mirrored, since a class may be a left or a right one.
  augmentations:
    - RandomAffine: {degrees: 10, scale: [0.8, 1.25], interpolation: bilinear}
    - ColorJitter: {brightness: 0.2, contrast: 0.2}
model:
  _target_: framework.models.Segmenter
  name: timm/resnet34.a1_in1k
losses:
  cross_entropy: {_target_: framework.losses.PixelCrossEntropy}
  dice: {_target_: framework.losses.Dice}
metrics:
  accuracy: null
  miou: {_target_: framework.metrics.IoU}
  iou: {_target_: framework.metrics.IoU, per_class: true}
parameter_groups:
  no_decay: true
  head_lr_multiplier: 10
training:
  batch_size: 8
  max_epochs: 30
  clip_norm: 1.0
  early_stop: {patience: 10, metric: miou}
