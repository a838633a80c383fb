# An encoder of sound alone
defaults:
  - audio_encoder: conv

_target_: framework.models.Unimodal
heads:
  classification: {_target_: framework.models.ClassificationHead}
