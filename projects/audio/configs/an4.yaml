# train config=an4 dataset.root=AN4
# Fine-tunes the smallest Whisper on people who spell words and speak numbers.
defaults:
  - task: speech_recognition

dataset:
  root: ???
  train: train.csv
  test: test.csv
model:
  name: openai/whisper-tiny
  language: en
  window: 7  # No recording is longer, and Whisper's usual 30 seconds would be mostly padding.
optimizer:
  lr: 1e-4
training:
  batch_size: 8
  max_epochs: 2
