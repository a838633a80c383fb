# Two streams that attend to each other
defaults:
  - image_encoder: timm
  - text_encoder: transformers

_target_: framework.models.ViLBERT
heads:
  classification: {_target_: framework.models.ClassificationHead}
