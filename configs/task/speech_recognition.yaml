# @package _global_
# train task=speech_recognition dataset.train=transcripts.csv
# Fine-tunes Whisper, or a CTC model such as wav2vec 2.0, on recordings with their transcripts.
defaults:
  - scheduler: warmup_linear

dataset:
  _target_: framework.data.Transcripts
  train: ???
  task: {_target_: framework.tasks.SpeechRecognition}
model:
  _target_: framework.models.SpeechRecognizer
  name: openai/whisper-small
losses:
  cross_entropy: null
  tokens: {_target_: framework.losses.LanguageModelLoss}
metrics:
  accuracy: null
  wer: {_target_: framework.metrics.WER}
  cer: {_target_: framework.metrics.CER}
generation:
  num_beams: 5  # As in transformers' pipeline.
parameter_groups:
  no_decay: true
  head_lr_multiplier: 10
training:
  batch_size: 16
  max_epochs: 10
  clip_norm: 1.0
  compile: false  # Each new length of a sound or a text would be compiled anew.
  early_stop: {metric: wer, patience: 3}
