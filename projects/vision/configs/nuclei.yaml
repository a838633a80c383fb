# train config=nuclei dataset.root=NUCLEI
# Trains a small U-Net on a pretrained ResNet-18 to mark the nuclei of cells in microscope images.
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
    - RandomAutocontrast: {p: 0.25}  # It makes empty crops bright, as glare does in a few images.
    - ColorJitter: {brightness: 0.4}
model:
  name: timm/resnet18.a1_in1k
  channels: [16, 16, 32, 64]
optimizer:
  lr: 3e-4
training:
  max_epochs: 50
  # One image with glare sways the IoU of so small a validation split, so it validates once and keeps the last weights.
  evaluation_interval: 1500
