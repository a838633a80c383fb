# train config=caption_matching dataset.root=COCO
# Is this caption about this photograph? MMBT, from a two-layer BERT and a frozen ResNet-18.
defaults:
  - dataset: coco_captions
  - model: mmbt
  - scheduler: warmup_linear

dataset:
  mismatch: 0.5
  image_processor: {size: 128}
model:
  image_encoder: {name: resnet18.a1_in1k, frozen: true, grid: 1}
  text_encoder: {name: google/bert_uncased_L-2_H-128_A-2}
optimizer:
  lr: 5e-4
scheduler:
  warmup_updates: 30
parameter_groups:
  no_decay: true
training:
  batch_size: 32
  micro_batch_size: 16   # Fixed micro-batches keep the dropout masks the same on any number of workers.
  max_updates: 1500
  evaluation_interval: 250
  clip_norm: 1.0
