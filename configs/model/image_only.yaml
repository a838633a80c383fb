# An image encoder alone
defaults:
  - image_encoder: timm

_target_: framework.models.Unimodal
heads:
  classification: {_target_: framework.models.ClassificationHead}
