# One transformer over words and image features, starting from BERT
defaults:
  - image_encoder: timm

_target_: framework.models.VisualBERT
name: google-bert/bert-base-uncased
heads:
  classification: {_target_: framework.models.ClassificationHead}
