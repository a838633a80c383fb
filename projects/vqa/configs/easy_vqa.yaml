# train config=easy_vqa
# Questions about a coloured shape, with a small CNN and an LSTM: minutes on a laptop.
defaults:
  - dataset: easy_vqa
  - model: cnn_lstm
  - scheduler: warmup_cosine

dataset:
  val_fraction: 0.05
  image_processor:
    train: [RandomHorizontalFlip, RandomVerticalFlip]   # No question says left or right.
model:
  image_encoder: {channels: [16, 32, 64, 96]}
  text_encoder: {size: 96, word_size: 32}
  fusion: product
  size: 256
  heads:
    classification: {hidden: [256]}
optimizer:
  lr: 2e-3
scheduler:
  warmup_updates: 200
parameter_groups:
  no_decay: true
training:
  batch_size: 64
  max_epochs: 12
  clip_norm: 1.0
  log_interval: 200
