# A folder of class subfolders
_target_: framework.data.ImageFolder
root: ???
image_processor:
  _target_: framework.data.ImageProcessor
  train: [{RandomResizedCrop: {scale: [0.5, 1.0]}}, RandomHorizontalFlip]
  eval: [Resize, CenterCrop]
