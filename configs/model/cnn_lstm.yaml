# A small CNN and an LSTM, from scratch: no download
defaults:
  - image_encoder: conv
  - text_encoder: lstm

_target_: framework.models.Fused
fusion: concat   # concat, product, gated, mlb or mfb
heads:
  classification: {_target_: framework.models.ClassificationHead}
