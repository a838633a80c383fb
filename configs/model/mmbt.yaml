# BERT reads the image as a second sentence
defaults:
  - image_encoder: timm
  - text_encoder: transformers

_target_: framework.models.MMBT
image_encoder: {grid: 2}
heads:
  classification: {_target_: framework.models.ClassificationHead}
