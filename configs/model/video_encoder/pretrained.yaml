# A video model of torchvision or transformers, or an image model over the frames
_target_: framework.models.VideoEncoder
name: resnet18.a1_in1k
