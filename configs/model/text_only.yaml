# A text encoder alone
defaults:
  - text_encoder: transformers

_target_: framework.models.Unimodal
heads:
  classification: {_target_: framework.models.ClassificationHead}
