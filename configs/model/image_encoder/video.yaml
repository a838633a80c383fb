# An encoder of clips in the place of the image's, for the models that join an image and a text
_target_: framework.models.VideoEncoder
name: resnet18.a1_in1k
