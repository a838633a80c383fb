# Top-down attention with Pythia's changes
defaults:
  - image_encoder: timm
  - text_encoder: lstm

_target_: framework.models.TopDown
attention: product
text_glimpses: 2
heads:
  classification: {_target_: framework.models.ClassificationHead, hidden: [2048], dropout: 0.3}
