# A small convolutional network over the frames, from scratch
_target_: framework.models.FrameEncoder
image_encoder: {_target_: framework.models.ConvEncoder}
