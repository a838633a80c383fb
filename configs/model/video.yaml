# A video model of torchvision or transformers, or an image model over the frames
_target_: framework.models.VideoClassifier
name: resnet18.a1_in1k
