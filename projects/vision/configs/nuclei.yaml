# train config=nuclei dataset.root=NUCLEI
# Trains a small U-Net from scratch to mark the nuclei of cells in microscope images.
defaults:
  - task: segmentation

dataset:
  root: ???
  train: instances_train.json
  test: instances_test.json
  size: 96
  augmentations:
    - RandomHorizontalFlip
    - RandomVerticalFlip
    - ColorJitter: {brightness: 0.4}
model:
  name: null
  channels: [16, 32, 64, 64]
optimizer:
  lr: 3e-3
training:
  max_epochs: 30
  evaluation_interval: 150
  # One image with glare sways the IoU of so small a validation split, so the last weights are kept.
  early_stop: {patience: null}
