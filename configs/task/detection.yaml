# @package _global_
# train task=detection dataset.train=objects.json
# Fine-tunes a pretrained detector on boxes in the format of COCO, YOLO or Pascal VOC.
defaults:
  - scheduler: warmup_cosine

dataset:
  _target_: framework.data.Objects
  train: ???
  task: {_target_: framework.tasks.Detection}
  augmentations: [RandomHorizontalFlip]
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
