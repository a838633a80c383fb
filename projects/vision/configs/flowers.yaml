# train config=flowers dataset.root=flower_photos
# Fine-tunes a ResNet-18 from ImageNet on photographs of five kinds of flower.
defaults:
  - dataset: image_folder
  - model: image_only
  - optimizer: adamw
  - scheduler: warmup_cosine

dataset:
  image_processor: {size: 160}
model:
  image_encoder: {name: resnet18.a1_in1k}
optimizer:
  lr: 1e-3
scheduler:
  warmup_updates: 30
parameter_groups:
  no_decay: true
  lr: {heads: 5e-3}
training:
  batch_size: 32
  micro_batch_size: 16   # A fixed size keeps BatchNorm the same on any number of workers.
  max_epochs: 4
