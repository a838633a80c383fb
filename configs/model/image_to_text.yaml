# A pretrained vision-language model or, with an image encoder, a causal model that reads its vectors
defaults:
  - image_encoder: null

_target_: framework.models.ImageToText
name: null
lora: null
