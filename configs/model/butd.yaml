# Top-down attention over an image, led by the question
defaults:
  - image_encoder: timm
  - text_encoder: lstm

_target_: framework.models.TopDown
heads:
  classification: {_target_: framework.models.ClassificationHead, hidden: [2048], dropout: 0.3}
