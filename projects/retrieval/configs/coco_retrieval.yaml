# train config=coco_retrieval dataset.root=COCO
# Find the image for a caption, and the captions for an image, with a dual encoder.
defaults:
  - dataset: coco_captions
  - model: dual_encoder
  - objective: contrastive
  - scheduler: warmup_cosine

dataset:
  val_fraction: 0.01
  text_processor: {max_length: 64}
model:
  # Without dropout, and with BatchNorm over all ranks, their number does not matter.
  text_encoder:
    pooling: mean
    config: {hidden_dropout_prob: 0, attention_probs_dropout_prob: 0}
optimizer:
  lr: 1e-4
scheduler:
  warmup_updates: 500
parameter_groups:
  no_decay: true
training:
  batch_size: 128
  sync_batchnorm: true
  max_epochs: 5
  clip_norm: 1.0
