# train config=spoken_digits dataset.root=recordings
# Recognises the ten digits in the Free Spoken Digit Dataset.
defaults:
  - dataset: audio_folder
  - model: audio_only
  - optimizer: adamw
  - scheduler: warmup_cosine

dataset:
  root: ???
  pattern: "{label}_{speaker}_{index}"
  splits: {test: index < 5}     # The official split.
  audio_processor: {sample_rate: 8000, mels: 40, frequency_masks: 1, time_masks: 2}
optimizer:
  lr: 2e-3
  weight_decay: 0.05
scheduler:
  warmup_updates: 100
training:
  batch_size: 32
  max_epochs: 15
  log_interval: 200
