# A small convolutional network on log-mel features, from scratch
_target_: framework.models.AudioConvEncoder
