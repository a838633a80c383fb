# Any torchvision model
_target_: framework.models.TorchvisionEncoder
name: resnet50
weights: DEFAULT   # null starts from scratch.
