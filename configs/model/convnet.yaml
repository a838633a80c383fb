# A small convolutional network
_target_: framework.models.ConvNet
