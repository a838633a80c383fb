# An encoder of clips; model/text_encoder=NAME and model/audio_encoder=NAME join it with text and sound
defaults:
  - video_encoder: pretrained
  - text_encoder: null
  - audio_encoder: null

_target_: framework.models.Tabular
heads:
  classification: {_target_: framework.models.ClassificationHead}
