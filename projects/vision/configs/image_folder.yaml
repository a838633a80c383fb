# train config=image_folder dataset.root=PHOTOS
# Any folder of class subfolders, with any torchvision model. model.weights=DEFAULT starts from pretrained weights.
defaults:
  - dataset: image_folder
  - model: torchvision
  - optimizer: adamw
  - scheduler: warmup_cosine

optimizer:
  lr: 3e-4
  weight_decay: 0.05
scheduler:
  warmup_updates: 10
parameter_groups:
  no_decay: true
training:
  batch_size: 32
  micro_batch_size: 16   # Fixed micro-batches keep BatchNorm the same on any number of workers.
  max_epochs: 10
  log_interval: 10
