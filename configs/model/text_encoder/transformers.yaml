# Any transformers text model, pretrained
_target_: framework.models.TransformersEncoder
name: google-bert/bert-base-uncased
