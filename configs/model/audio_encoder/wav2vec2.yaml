# wav2vec 2.0, pretrained
_target_: framework.models.TransformersAudioEncoder
name: facebook/wav2vec2-base-960h
