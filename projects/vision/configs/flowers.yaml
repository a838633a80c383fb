# train config=flowers dataset.root=flower_photos
# Fine-tunes a small vision transformer from ImageNet on photographs of five kinds of flower.
defaults:
  - dataset: image_folder
  - model: image_only
  - optimizer: adamw
  - scheduler: warmup_cosine

dataset:
  image_processor: {size: 160, draft: true}
model:
  image_encoder: {name: vit_small_patch16_224.augreg_in21k_ft_in1k}
optimizer:
  lr: 1e-4
scheduler:
  warmup_updates: 20
parameter_groups:
  no_decay: true
  lr: {heads: 2e-3}
training:
  batch_size: 32
  micro_batch_size: 16
  max_epochs: 2
