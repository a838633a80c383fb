# @package _global_
# train task=detection dataset.train=objects.json
# Fine-tunes a pretrained detector on boxes in the format of COCO, YOLO or Pascal VOC.
defaults:
  - scheduler: warmup_cosine

dataset:
  _target_: framework.data.Objects
  train: ???
  task: {_target_: framework.tasks.Detection}
  # Nothing is mirrored, since a class may be a letter or a sign that points left.
  augmentations:
    - RandomAffine: {degrees: 0, translate: [0.05, 0.05], scale: [0.8, 1.1], interpolation: bilinear}
    - ColorJitter: {brightness: 0.2, contrast: 0.2}
model:
  _target_: framework.models.Detector
  name: facebook/detr-resnet-50
losses:
  cross_entropy: null
  classes: {_target_: framework.losses.DetectionLoss, part: class}
  boxes: {_target_: framework.losses.DetectionLoss, part: box}
metrics:
  accuracy: null
  map: {_target_: framework.metrics.MeanAveragePrecision}
  map_50: {_target_: framework.metrics.MeanAveragePrecision, iou: 0.5}
parameter_groups:
  no_decay: true
  head_lr_multiplier: 20
training:
  batch_size: 8
  max_epochs: 30
  clip_norm: 0.1
  # bf16 would round the edges of a box to several pixels, and each new size of an image would be compiled anew.
  precision: fp32
  compile: false
  early_stop: {metric: map, patience: 5}
