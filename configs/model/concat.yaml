# Pretrained encoders, joined by a fusion
defaults:
  - image_encoder: timm
  - text_encoder: transformers

_target_: framework.models.Fused
fusion: concat   # concat, product, gated, mlb or mfb
heads:
  classification: {_target_: framework.models.ClassificationHead}
