# train config=vqa2 dataset.root=VQA
# VQA v2 with Pythia, on the cells of a frozen ResNet-50.
defaults:
  - dataset: vqa2
  - model: pythia
  - objective: vqa
  - scheduler: warmup_linear

dataset:
  text_processor: {max_length: 24}
model:
  image_encoder: {frozen: true}
  heads:
    classification: {_target_: framework.models.MultiLabelHead, hidden: [2048], dropout: 0.3}
optimizer:
  lr: 1e-3
scheduler:
  warmup_updates: 1000
parameter_groups:
  no_decay: true
training:
  batch_size: 512
  micro_batch_size: 64   # Fixed micro-batches keep the dropout masks the same on any number of workers.
  max_epochs: 12
  clip_norm: 0.25
prediction:
  format: vqa
