# Any torchvision classifier, by name
_target_: framework.models.TorchvisionClassifier
name: resnet18
weights: null   # DEFAULT downloads pretrained weights.
