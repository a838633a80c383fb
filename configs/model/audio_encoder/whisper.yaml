# Whisper's encoder, pretrained
_target_: framework.models.TransformersAudioEncoder
name: openai/whisper-base
