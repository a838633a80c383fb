# train config=coco_detection dataset.root=COCO
# Fine-tunes DETR on the boxes of COCO 2017. With run_type=test, it scores the published weights.
defaults:
  - task: detection

dataset:
  root: ???
  train: instances_train2017.json
  test: instances_val2017.json
  augmentations: [RandomHorizontalFlip]
  skip_empty_boxes: true  # The official training file has some.
optimizer:
  lr: 1e-5
training:
  batch_size: 16
  max_epochs: 1
