# Pretrained encoders with a head each, whose scores are averaged
defaults:
  - image_encoder: timm
  - text_encoder: transformers

_target_: framework.models.LateFusion
heads:
  classification: {_target_: framework.models.ClassificationHead}
