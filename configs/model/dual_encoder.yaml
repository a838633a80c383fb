# Images and texts in one space, as in CLIP; for objective=contrastive
defaults:
  - image_encoder: timm
  - text_encoder: transformers

_target_: framework.models.DualEncoder
