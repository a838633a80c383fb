# Any timm model, pretrained
_target_: framework.models.TimmEncoder
name: resnet50.a1_in1k
