# @package _global_
# train task=masked_language_model dataset.train=texts.csv
# Adapts a pretrained encoder, such as BERT, to your texts by hiding some of their tokens and predicting them.
defaults:
  - dataset: annotations
  - model: transformers
  - scheduler: warmup_linear

dataset:
  text_processor: {mask_probability: 0.15}
model:
  name: distilbert/distilbert-base-uncased
  model_class: AutoModelForMaskedLM
losses:
  cross_entropy: {target_key: word_targets, class_dim: -1}
metrics:
  accuracy: {target_key: word_targets, class_dim: -1}
parameter_groups:
  no_decay: true
training:
  max_epochs: 3
  clip_norm: 1.0
