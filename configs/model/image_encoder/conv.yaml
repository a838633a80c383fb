# A small convolutional network, from scratch
_target_: framework.models.ConvEncoder
